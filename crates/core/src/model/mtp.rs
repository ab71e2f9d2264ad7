//! Multi-token prediction: one more layer, which guesses the token after next from the model's hidden state and the
//! next token. It shares the model's embedding table and output matrix.

use strata_kernels::Device;

use super::{AnyLayer, Family, Layer};
use crate::layers::{Builder, ForwardContext, MatrixId, Residual, RmsNorm};
use crate::store::Error;

pub(super) struct Mtp {
    embedding_norm: RmsNorm,
    embedding_projection: MatrixId,
    hidden_norm: RmsNorm,
    hidden_projection: MatrixId,
    layer: Box<dyn AnyLayer>,
    pub head: Residual,
}

impl Mtp {
    /// The builder must be at the layer after the model's last.
    pub fn new(builder: &mut Builder, family: &Family) -> Result<Self, Error> {
        let Some(build_head) = family.mtp_head else {
            let name = family.gguf_name;
            return Err(Error::Unsupported(format!("Strata knows no MTP layer for {name}; use --speculate lookup")));
        };
        let size = builder.hidden;
        let head = build_head(builder)?;
        let streams = head.stream_count();
        // Each row is the weights for the embedding, and then those for the hidden state.
        let mut both = builder.tensor("nextn.eh_proj", &[size, 2 * size])?;
        if !size.is_multiple_of(both.format.block().0) {
            return Err(builder.invalid("embedding_length", size, "whole blocks of the MTP layer's weight type"));
        }
        both.shape = vec![2 * size, size];
        builder.scratch(4 * streams * size);
        builder.is_mtp = true;
        Ok(Self {
            embedding_projection: builder.add_matrix(both.alternate(0, 1)),
            hidden_projection: builder.add_matrix(both.alternate(1, 1)),
            embedding_norm: builder.rms_norm("nextn.enorm", size, 1)?,
            hidden_norm: builder.rms_norm("nextn.hnorm", size, streams)?,
            layer: (family.layer)(builder)?,
            head,
        })
    }

    pub fn forward<D: Device>(&self, cx: &ForwardContext<D>, embedded: &D::Buffer, hidden: &D::Buffer) -> D::Buffer
    where
        dyn AnyLayer: Layer<D>,
    {
        let size = self.hidden_norm.size;
        let streams = self.head.stream_count();
        let each_stream = cx.device.reshape(cx.rms_norm(self.hidden_norm, hidden), size);
        let mut x = cx.device.reshape(cx.linear(self.hidden_projection, &each_stream), streams * size);
        drop(each_stream);
        let embedded = cx.linear(self.embedding_projection, &cx.rms_norm(self.embedding_norm, embedded));
        cx.device.add(&mut x, &cx.device.repeat(&embedded, streams), 1.0);
        self.layer.forward(cx, &mut x);
        x
    }
}
