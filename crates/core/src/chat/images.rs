//! Images in a conversation.
//!
//! A template sees each as a numbered mark, which users' text cannot spell. Afterwards the marks become the model's
//! own image tokens, so a template may move a message or drop it.

use std::collections::HashSet;
use std::sync::Mutex;

use sha2::{Digest, Sha256};
use strata_kernels::KvType;

use super::guard::IMAGE;
use super::{Conversation, Error, Picture, Tokenizer};
use crate::protocol::engine::{Image, Token, VisionConfig};
use crate::store;
use crate::vision::{self, ImageError, Processor, Tower, Views};

pub(super) const MAX_IMAGES: usize = 1024;
const MAX_DECODED: usize = 1 << 14;

pub struct Vision {
    processor: Processor,
    pad: Token,
    /// The digests of the files that are known to decode.
    decoded: Mutex<HashSet<[u8; 32]>>,
}

/// The images of a rendered prompt, in order.
pub(super) type Shown<'a> = Vec<(&'a Picture, Views)>;

pub(super) fn mark(number: usize) -> String {
    format!("{IMAGE}{number};")
}

/// The text up to the first mark, then each mark's number and the text that follows it.
pub(super) fn split(text: &str) -> (&str, impl Iterator<Item = (usize, &str)>) {
    let mut pieces = text.split(IMAGE);
    let marked = |piece| str::split_once(piece, ';').and_then(|(number, rest)| Some((number.parse().ok()?, rest)));
    (pieces.next().unwrap_or_default(), pieces.map(move |piece| marked(piece).unwrap_or((usize::MAX, piece))))
}

impl Picture {
    pub(super) fn error(&self, problem: ImageError) -> Error {
        Error::Image { name: self.name.clone(), problem }
    }
}

impl Vision {
    /// Checks the whole encoder, so that the engine need not start to find it wrong.
    pub(super) fn read(config: &VisionConfig, hidden: usize, tokenizer: &Tokenizer) -> Result<Self, store::Error> {
        let processor = Tower::read(config, hidden, KvType::F32)?.processor;
        let pad = tokenizer.token(processor.pad()).ok_or_else(|| {
            let encoder = config.encoder.display();
            let pad = processor.pad();
            store::Error::Unsupported(format!("{encoder} is the encoder of another model: this one has no token {pad}"))
        })?;
        Ok(Self { processor, pad, decoded: Mutex::default() })
    }

    /// Writes each image's tokens in place of its mark. Reads only the files' headers.
    pub(super) fn expand<'a>(&self, text: &str, conversation: &'a Conversation) -> Result<(String, Shown<'a>), Error> {
        let pictures = Vec::from_iter(conversation.pictures());
        let (first, marks) = split(text);
        let mut text = String::from(first);
        let mut shown = Vec::new();
        for (number, rest) in marks {
            if let Some(&picture) = pictures.get(number) {
                let layout =
                    self.processor.layout(vision::dimensions(&picture.file).map_err(|problem| picture.error(problem))?);
                text.truncate(text.strip_suffix(self.processor.placeholder()).unwrap_or(&text).len());
                text += &self.processor.text(layout);
                shown.push((picture, layout));
            }
            text += rest;
        }
        Ok((text, shown))
    }

    /// Finds each view among the prompt's tokens.
    pub(super) fn place(&self, shown: Shown, tokens: &[Token], scope: &str) -> Result<Vec<Image>, Error> {
        let mut runs = tokens.chunk_by(|a, b| a == b).scan(0, |end, run| {
            *end += run.len();
            Some((*end - run.len(), run))
        });
        let mut images = Vec::new();
        for (picture, layout) in shown {
            let mut start = || runs.find(|(_, run)| run[0] == self.pad && run.len() == layout.view_tokens());
            let starts: Option<_> = (0..layout.count()).map(|_| Some(start()?.0)).collect();
            let starts = starts.ok_or_else(|| Error::Refused("it breaks up an image's tokens".into()))?;
            images.push(Image {
                digest: digest(picture, scope),
                file: picture.file.clone(),
                grid: layout.grid,
                starts,
            });
        }
        Ok(images)
    }

    /// Decodes a file that is new, so that a broken one never reaches the engine.
    pub(super) fn check(&self, picture: &Picture, scope: &str) -> Result<(), ImageError> {
        let digest = digest(picture, scope);
        // The lock also bounds the memory: one image is decoded at a time.
        let mut decoded = self.decoded.lock().unwrap_or_else(|error| error.into_inner());
        if !decoded.contains(&digest) {
            vision::decode(&picture.file)?;
            if decoded.len() == MAX_DECODED {
                decoded.clear();
            }
            decoded.insert(digest);
        }
        Ok(())
    }
}

fn digest(picture: &Picture, scope: &str) -> [u8; 32] {
    Sha256::new().chain_update(scope).chain_update(picture.file.bytes()).finalize().into()
}
