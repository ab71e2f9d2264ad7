//! What a model's header alone tells, which is enough to list it.

use std::collections::HashMap;

use sha2::{Digest, Sha256};
use strata_core::hub::name::Located;
use strata_core::model::{Model, converted, target_format};
use strata_core::protocol::admin::Purpose;
use strata_core::store::{Error, Header};

use crate::error::ApiError;

pub struct Outline {
    pub purpose: Purpose,
    pub architecture: String,
    pub context_length: usize,
    pub hidden: usize,
    pub parameters: usize,
    /// Of the weights as they are run, with the type that most of them have.
    pub bytes: usize,
    pub weight_type: &'static str,
    pub is_gguf: bool,
    pub modified: jiff::Timestamp,
    /// Changes when the files do.
    pub digest: String,
}

impl Outline {
    pub fn new(files: &Located, header: &Header, model: &Model) -> Result<Self, Error> {
        let header = match &files.quantize {
            Some(quantize) => &converted(header, target_format(&quantize.format)?),
            None => header,
        };
        let mut bytes_by_type = HashMap::<_, usize>::new();
        for tensor in header.tensors.values() {
            *bytes_by_type.entry(tensor.format.name()).or_default() += tensor.bytes();
        }
        let modified = files.path.metadata().and_then(|found| found.modified()).ok();
        Ok(Self {
            purpose: model.purpose(),
            architecture: header.metadata.require::<&str>("general.architecture")?.into(),
            context_length: model.context_length,
            hidden: model.hidden,
            parameters: header.tensors.values().map(|tensor| tensor.rows() * tensor.cols()).sum(),
            bytes: bytes_by_type.values().sum(),
            weight_type: bytes_by_type.iter().max_by_key(|&(name, bytes)| (bytes, name)).map_or("", |(name, _)| name),
            is_gguf: files.quantize.is_some() || files.path.is_file(),
            modified: modified.and_then(|time| time.try_into().ok()).unwrap_or_default(),
            digest: format!("{:x}", Sha256::digest(format!("{files:?}"))),
        })
    }

    pub fn require(&self, wanted: Purpose) -> Result<(), ApiError> {
        if self.purpose == wanted {
            return Ok(());
        }
        let words = |purpose| match purpose {
            Purpose::Generation => ("generating text", "/v1/chat/completions"),
            Purpose::Embedding => ("embedding", "/v1/embeddings"),
            Purpose::Reranking => ("reranking", "/v1/rerank"),
        };
        let (own, route) = words(self.purpose);
        let wanted = words(wanted).0;
        let message = format!("this model is for {own} ({route}) and not for {wanted}; ask for one that is");
        Err(ApiError::Invalid { reason: message.clone(), message, param: Some("model".into()) })
    }
}
