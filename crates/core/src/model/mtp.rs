//! Multi-token prediction: one more layer, which guesses the token after next from the model's hidden state and the
//! next token. It shares the model's embedding table and head.

use strata_kernels::Device;

use super::{Architecture, Layer};
use crate::backend::{Backend, Buffer};
use crate::layers::{MatrixId, Norm, Pass, Residual, Wiring};
use crate::store::Error;

pub(super) struct Mtp {
    embedding: (Norm, MatrixId),
    hidden: (Norm, MatrixId),
    layer: Layer,
    pub head: Residual,
}

impl Mtp {
    /// The wiring must be at the layer after the model's last.
    pub fn new(w: &mut Wiring, architecture: &Architecture) -> Result<Self, Error> {
        let unknown = || {
            Error::Unsupported(format!("Strata knows no MTP layer for {}; use --speculate lookup", architecture.name))
        };
        let (size, head) = (w.hidden, architecture.mtp_head.ok_or_else(unknown)?(w)?);
        let streams = head.stream_count();
        // Each row is the weights for the embedding, and then those for the hidden state.
        let mut both = w.tensor("nextn.eh_proj", &[size, 2 * size])?;
        if !size.is_multiple_of(both.format.block().0) {
            return Err(w.wrong("embedding_length", size, "whole blocks of the MTP layer's weight type"));
        }
        both.shape = vec![2 * size, size];
        let [first, second] =
            [0, 1].map(|half| w.add_matrix(both.select((half..2 * size).step_by(2).map(|row| row..row + 1))));
        w.scratch(4 * streams * size);
        w.is_drafting = true;
        Ok(Self {
            embedding: (w.norm("nextn.enorm", size, 1)?, first),
            hidden: (w.norm("nextn.hnorm", size, streams)?, second),
            layer: (architecture.layer)(w)?,
            head,
        })
    }

    pub fn forward<B: Backend>(&self, pass: &Pass<B>, embedded: &Buffer<B>, hidden: &Buffer<B>) -> Buffer<B> {
        let (device, size, streams) = (pass.device, self.hidden.0.size, self.head.stream_count());
        let each_stream = device.reshape(pass.norm(self.hidden.0, hidden), size);
        let mut x = device.reshape(pass.linear(self.hidden.1, &each_stream), streams * size);
        drop(each_stream);
        let embedded = pass.linear(self.embedding.1, &pass.norm(self.embedding.0, embedded));
        device.add(&mut x, &device.repeat(&embedded, streams), 1.0);
        self.layer.forward(pass, &mut x);
        x
    }
}
