//! The model families. Each is one file with its settings, tensor names and layer, and no arithmetic or device code.

mod bert;
mod convert;
mod decoder;
mod deepseek_v3;
mod deepseek_v4;
mod gemma3;
mod gemma4;
mod glm4;
mod glm5_next;
mod gpt_oss;
mod granite;
mod import;
mod llama;
mod minimax_m2;
mod mtp;
mod mtp_file;
mod nemotron_h;
mod output;
mod qwen2;
mod qwen3;
mod qwen3_5;
mod qwen3_next;
mod qwen4;
mod rope_scaling;
mod transformer;
mod unread;

use std::path::Path;

pub use convert::{convert, converted, narrowed, target_format};
use import::{Config, Import};
pub(crate) use import::{POOLING_CONFIG, check_family};
pub use mtp_file::{MtpSource, find_mtp};
pub(crate) use mtp_file::{is_mtp_file, mtp_files};
pub(crate) use output::Pooling;
pub use rope_scaling::scale_rope;
use strata_kernels::Device;
use strata_kernels::cpu::Cpu;
use strata_kernels::gpu::Gpu;
pub use transformer::Model;
pub(crate) use transformer::Part;

use crate::layers::{Builder, ForwardContext, Residual};
use crate::store::vocab::{self, Vocab};
use crate::store::{Error, Header, gguf};

const FAMILIES: &[Family] = &[
    llama::LLAMA,
    llama::MISTRAL,
    llama::MIXTRAL,
    granite::DENSE,
    granite::MOE,
    qwen2::DENSE,
    qwen3::DENSE,
    qwen3::MOE,
    qwen3_next::MOE,
    qwen3_5::DENSE,
    qwen3_5::MOE,
    qwen4::EXP,
    gpt_oss::MOE,
    gemma3::TEXT,
    gemma4::TEXT,
    minimax_m2::MOE,
    nemotron_h::MOE,
    glm4::MOE,
    glm5_next::MOE,
    deepseek_v3::MOE,
    deepseek_v3::KIMI_K2,
    deepseek_v3::GLM4_MOE_LITE,
    deepseek_v4::MOE,
    bert::BERT,
    bert::XLM_ROBERTA,
];

struct Family {
    gguf_name: &'static str,
    /// Its name in transformers.
    model_type: &'static str,
    /// Gives a `config.json` the family's defaults, and the names that other families have for its settings.
    complete_config: fn(&mut Config) -> Result<(), Error>,
    /// From a Hugging Face folder to GGUF. A file with only an MTP layer has tensors but no settings.
    import_settings: fn(&mut Import) -> Result<(), Error>,
    import_tensors: fn(&mut Import) -> Result<(), Error>,
    layer: BuildLayer,
    /// An encoder has none.
    head: Option<Head>,
    mtp_head: Option<Head>,
    scales: fn(&Builder) -> Result<Scales, Error>,
}

/// What is done to the embeddings, and to the logits.
#[derive(Clone, Copy)]
pub(crate) struct Scales {
    pub embedding: f32,
    pub logit_divisor: f32,
    pub logit_cap: Option<f32>,
}

type BuildLayer = fn(&mut Builder) -> Result<Box<dyn AnyLayer>, Error>;
/// Builds what comes between the last layer and the output matrix.
type Head = fn(&mut Builder) -> Result<Residual, Error>;

pub(crate) trait Layer<D: Device> {
    fn forward(&self, cx: &ForwardContext<D>, x: &mut D::Buffer);
}

/// A layer for every device.
pub(crate) trait AnyLayer: Layer<Cpu> + Layer<Gpu> {}

impl<T: Layer<Cpu> + Layer<Gpu>> AnyLayer for T {}

impl Family {
    /// What a family starts from.
    const fn new(gguf_name: &'static str, model_type: &'static str, layer: BuildLayer) -> Self {
        Self {
            gguf_name,
            model_type,
            complete_config: |_| Ok(()),
            import_settings: |_| Ok(()),
            import_tensors: |import| import.rename(&[]),
            layer,
            head: Some(decoder::output_norm),
            mtp_head: None,
            scales: decoder::scales,
        }
    }

    fn of(header: &Header) -> Result<&'static Self, Error> {
        Self::find(header.metadata.require("general.architecture")?, |family| family.gguf_name)
    }

    fn find(name: &str, name_of: impl Fn(&Self) -> &'static str) -> Result<&'static Self, Error> {
        FAMILIES.iter().find(|known| name_of(known) == name).ok_or_else(|| {
            let mut known = Vec::from_iter(FAMILIES.iter().map(name_of));
            known.dedup();
            let known = known.join(", ");
            Error::Unsupported(format!("the architecture {name:?} is not supported; Strata runs {known}"))
        })
    }
}

/// The header of a Hugging Face folder, a GGUF file, or the first file of a split GGUF.
pub fn open(path: &Path) -> Result<Header, Error> {
    if path.is_dir() { import::read(path) } else { gguf::read(path).and_then(convert::migrate) }
}

/// Whether each of the model's tokens sees the whole text.
pub(crate) fn is_encoder(header: &Header) -> bool {
    Family::of(header).is_ok_and(|family| family.head.is_none())
}

/// As [`open`], but only if Strata has the model's layers, settings and kind of tokenizer.
pub fn open_runnable(path: &Path) -> Result<Header, Error> {
    let header = open(path)?;
    Model::read(&header)?;
    Vocab::read(&*vocab::keys(&header)?)?;
    Ok(header)
}
