//! Checkpoints in FP8 or MXFP4, which store a matrix as two tensors.

use serde_json::Value;

use super::Import;
use crate::store::{Error, Raw, RawType, Tensor};

const SETTING: &str = "quantization_config";

impl Import {
    /// Makes a tensor of each raw one, or of each pair.
    pub(super) fn join_quantized(&mut self) -> Result<(), Error> {
        let setting: Value = self.config.get(SETTING)?.unwrap_or_default();
        let tile: Option<[usize; 2]> = serde_json::from_value(setting["weight_block_size"].clone()).ok();
        let method = &setting["quant_method"];
        if !(setting.is_null() || method == "mxfp4" || (method == "fp8" && tile.is_some())) {
            return Err(self.config.invalid(SETTING, "FP8 in blocks, or MXFP4, for Strata to run it"));
        }
        for name in Vec::from_iter(self.stored.raw.keys().cloned()) {
            let Some(kind) = self.stored.raw.get(&name).map(|raw| raw.kind) else { continue };
            let stem = name.trim_end_matches("_blocks").trim_end_matches(".weight");
            let tensor = match (kind, tile) {
                (RawType::I32 | RawType::I64, _) => self.take_raw(&name).map(Tensor::widened),
                (RawType::Bytes, _) if stem != name => {
                    let exponents =
                        self.take_raw(&format!("{stem}_scales")).or(self.take_raw(&format!("{stem}.scale")));
                    self.take_raw(&name)
                        .zip(exponents)
                        .and_then(|(codes, exponents)| Tensor::from_mxfp4(codes, exponents))
                }
                (RawType::E4M3, Some(tile)) => {
                    let scales =
                        self.take_scales(&format!("{name}_scale_inv")).or(self.take_scales(&format!("{stem}.scale")));
                    self.take_raw(&name).zip(scales).and_then(|(values, scales)| Tensor::from_fp8(values, scales, tile))
                }
                _ => continue,
            };
            let problem = || Error::Corrupt {
                path: self.path.clone(),
                problem: format!("tensor {name} has no scales that fit it"),
            };
            self.stored.tensors.insert(name.trim_end_matches("_blocks").into(), tensor.ok_or_else(problem)?);
        }
        match self.stored.raw.first_key_value() {
            Some((name, raw)) => Err(Error::weight_type(name, format!("{:?}", raw.kind))),
            None => Ok(()),
        }
    }

    fn take_raw(&mut self, name: &str) -> Option<Raw> {
        self.stored.raw.remove(name)
    }

    fn take_scales(&mut self, name: &str) -> Option<Tensor> {
        self.take_raw(name).map(Tensor::widened).or_else(|| self.stored.tensors.remove(name))
    }
}
