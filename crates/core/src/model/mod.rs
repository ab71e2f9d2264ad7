//! The model families. Each is one file with its settings, tensor names and layer, and no arithmetic or device code.

mod convert;
mod decoder;
mod granite;
mod import;
mod llama;
mod mtp;
mod mtp_file;
mod qwen3;
mod qwen3_5;
mod qwen4;
mod rope_scaling;
mod transformer;
mod unread;

use std::path::Path;

pub use convert::{convert, converted, target_format};
use import::Import;
pub(crate) use import::check_family;
pub use mtp_file::{MtpSource, find_mtp};
pub(crate) use mtp_file::{is_mtp_file, mtp_files};
pub use rope_scaling::scale_rope;
use strata_kernels::Device;
use strata_kernels::cpu::Cpu;
use strata_kernels::gpu::Gpu;
pub use transformer::Model;
pub(crate) use transformer::Part;

use crate::layers::{Builder, ForwardContext, Residual};
use crate::store::vocab::{self, Vocab};
use crate::store::{Error, Header, gguf};

const FAMILIES: &[Family] =
    &[llama::LLAMA, llama::MISTRAL, granite::MOE, qwen3::DENSE, qwen3::MOE, qwen3_5::MOE, qwen4::EXP];

struct Family {
    gguf_name: &'static str,
    /// Its name in transformers.
    model_type: &'static str,
    /// From a Hugging Face folder to GGUF. A file with only an MTP layer has tensors but no settings.
    import_settings: fn(&mut Import) -> Result<(), Error>,
    import_tensors: fn(&mut Import) -> Result<(), Error>,
    layer: fn(&mut Builder) -> Result<Box<dyn AnyLayer>, Error>,
    head: Head,
    mtp_head: Option<Head>,
}

/// Builds what comes between the last layer and the output matrix.
type Head = fn(&mut Builder) -> Result<Residual, Error>;

pub(crate) trait Layer<D: Device> {
    fn forward(&self, cx: &ForwardContext<D>, x: &mut D::Buffer);
}

/// A layer for every device.
pub(crate) trait AnyLayer: Layer<Cpu> + Layer<Gpu> {}

impl<T: Layer<Cpu> + Layer<Gpu>> AnyLayer for T {}

impl Family {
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

/// As [`open`], but only if Strata has the model's layers, settings and kind of tokenizer.
pub fn open_runnable(path: &Path) -> Result<Header, Error> {
    let header = open(path)?;
    Model::read(&header)?;
    Vocab::read(&*vocab::keys(&header)?)?;
    Ok(header)
}
