//! Turning floats into weights.

use half::{bf16, f16};

use super::Format;

impl Format {
    /// The formats that [`Format::encode`] writes.
    pub const ENCODABLE: &[Self] = &[Self::Q8_0, Self::Q4_0, Self::F16, Self::BF16, Self::F32];

    pub fn encode(self, weights: &[f32], bytes: &mut [u8]) {
        assert_eq!(bytes.len(), self.bytes(weights.len()));
        let (block_weights, block_bytes) = self.block();
        for (weights, block) in weights.chunks_exact(block_weights).zip(bytes.chunks_exact_mut(block_bytes)) {
            match self {
                Self::F32 => block.copy_from_slice(&weights[0].to_le_bytes()),
                Self::F16 => block.copy_from_slice(&f16::from_f32(weights[0]).to_le_bytes()),
                Self::BF16 => block.copy_from_slice(&bf16::from_f32(weights[0]).to_le_bytes()),
                Self::Q8_0 => {
                    let (inverse, codes) = scale_block(extreme(weights).abs() / 127.0, block);
                    for (code, weight) in codes.iter_mut().zip(weights) {
                        *code = ((weight * inverse).round() as i8).cast_unsigned();
                    }
                }
                Self::Q4_0 => {
                    // The extreme weight gets -8, the one level that has no opposite.
                    let (inverse, codes) = scale_block(extreme(weights) / -8.0, block);
                    let nibble = |weight: f32| ((weight * inverse + 8.5) as u8).min(15);
                    for (at, code) in codes.iter_mut().enumerate() {
                        *code = nibble(weights[at]) | nibble(weights[at + 16]) << 4;
                    }
                }
                _ => panic!("{self} cannot be encoded"),
            }
        }
    }

    /// Fills `bytes` with random weights of about this standard deviation, for tests and generated models.
    pub fn randomize(self, bytes: &mut [u8], deviation: f32, rng: &mut fastrand::Rng) {
        let (block_weights, block_bytes) = self.block();
        if self.is_float() {
            for weight in bytes.chunks_exact_mut(block_bytes) {
                self.encode(&[(rng.f32() - 0.5) * 12f32.sqrt() * deviation], weight);
            }
            return;
        }
        rng.fill(bytes);
        let sample_bytes = bytes.len().min(64 * block_bytes);
        let mut sample = vec![0.0; sample_bytes / block_bytes * block_weights];
        for block in bytes[..sample_bytes].chunks_exact_mut(block_bytes) {
            self.set_scale(block, 1.0);
        }
        self.decode(&bytes[..sample_bytes], &mut sample);
        let scale = deviation / (sample.iter().map(|weight| weight * weight).sum::<f32>() / sample.len() as f32).sqrt();
        for block in bytes.chunks_exact_mut(block_bytes) {
            self.set_scale(block, scale * (0.75 + rng.f32() / 2.0) * if rng.bool() { 1.0 } else { -1.0 });
        }
    }

    /// Sets a block's scale, and its min so that random codes give weights around zero.
    fn set_scale(self, block: &mut [u8], scale: f32) {
        let mut put = |at: usize, value: f32| block[at..at + 2].copy_from_slice(&f16::from_f32(value).to_le_bytes());
        let (at, min) = match self {
            Self::MXFP4 => {
                block[0] = (scale.abs().log2().round() + 128.0) as u8;
                return;
            }
            Self::IQ1_M => {
                let bits = f16::from_f32(scale).to_bits();
                for i in 0..4 {
                    block[49 + 2 * i] = block[49 + 2 * i] & 15 | ((bits >> (4 * i)) as u8) << 4;
                }
                return;
            }
            Self::Q6_K => (208, None),
            Self::Q3_K => (108, None),
            Self::Q2_K => (80, Some(1.5)),
            Self::Q4_K => (0, Some(7.5)),
            Self::Q5_K => (0, Some(15.5)),
            Self::Q4_1 => (0, Some(-7.5)),
            Self::Q5_1 => (0, Some(-15.5)),
            _ => (0, None),
        };
        put(at, scale);
        if let Some(middle_code) = min {
            put(at + 2, scale * middle_code);
        }
    }
}

/// The first of the weights that are furthest from zero.
fn extreme(weights: &[f32]) -> f32 {
    weights.iter().fold(0.0, |best, &weight| if weight.abs() > best.abs() { weight } else { best })
}

/// Writes the block's leading scale. Returns its inverse and the rest of the block.
fn scale_block(scale: f32, block: &mut [u8]) -> (f32, &mut [u8]) {
    block[..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
    (if scale == 0.0 { 0.0 } else { scale.recip() }, &mut block[2..])
}
