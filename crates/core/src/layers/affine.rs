//! The matrices and norms of encoders, which all have a bias.

use strata_kernels::{Device, Gelu};

use super::{Builder, MatrixId, VectorId, Weights};
use crate::store::Error;

#[derive(Clone, Copy)]
pub struct Linear {
    pub weights: MatrixId,
    pub bias: VectorId,
}

#[derive(Clone, Copy)]
pub struct LayerNorm {
    weights: VectorId,
    bias: VectorId,
    epsilon: f32,
}

impl Linear {
    pub fn new(builder: &mut Builder, stem: &str, rows: usize, cols: usize) -> Result<Self, Error> {
        let weights = builder.matrix(stem, rows, cols)?;
        Ok(Self { weights, bias: builder.vector(&format!("{stem}.bias"), &[rows])? })
    }

    pub fn forward<D: Device>(self, device: &D, weights: &Weights<D>, x: &D::Buffer, gelu: Option<Gelu>) -> D::Buffer {
        let mut y = device.linear(weights.matrix(self.weights), x);
        device.bias(&mut y, weights.vector(self.bias), gelu);
        y
    }
}

impl LayerNorm {
    pub fn new(builder: &mut Builder, stem: &str, epsilon: f32) -> Result<Self, Error> {
        let weights = builder.vector(stem, &[builder.hidden])?;
        Ok(Self { weights, bias: builder.vector(&format!("{stem}.bias"), &[builder.hidden])?, epsilon })
    }

    pub fn forward<D: Device>(self, device: &D, weights: &Weights<D>, x: &D::Buffer) -> D::Buffer {
        device.layer_norm(x, [weights.vector(self.weights), weights.vector(self.bias)], self.epsilon)
    }
}
