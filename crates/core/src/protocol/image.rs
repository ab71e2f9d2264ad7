//! An image's file on its way from a request to the engine.

use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};

/// A file's bytes, which may or may not be an image. In JSON it is base64.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct ImageFile(Arc<[u8]>);

impl ImageFile {
    pub fn new(bytes: impl Into<Arc<[u8]>>) -> Self {
        Self(bytes.into())
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }
}

impl From<ImageFile> for String {
    fn from(file: ImageFile) -> Self {
        BASE64_STANDARD.encode(file.0)
    }
}

impl TryFrom<String> for ImageFile {
    type Error = base64::DecodeError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        BASE64_STANDARD.decode(text).map(Self::new)
    }
}

impl std::fmt::Debug for ImageFile {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "an image of {} bytes", self.0.len())
    }
}
