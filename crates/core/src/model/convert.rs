//! Writing a model as a GGUF in another weight type, a few rows at a time.

use std::borrow::Cow;
use std::ops::Range;
use std::path::Path;

use strata_kernels::Format;

use super::Model;
use crate::layers::yarn_magnitude;
use crate::store::gguf::{self, Entry};
use crate::store::{Error, Header, Sources, Tensor, vocab};

/// The weight type of this name, if Strata can write it.
pub fn target_format(name: &str) -> Result<Format, Error> {
    Format::from_name(name).filter(|format| Format::ENCODABLE.contains(format)).ok_or_else(|| {
        let known = Format::ENCODABLE.iter().map(|format| format.name()).collect::<Vec<_>>().join(", ");
        Error::Unsupported(format!("Strata cannot quantize to {name}; choose one of {known}, or a ready-made GGUF"))
    })
}

/// Version 1 of Strata's own GGUFs has YaRN's whole magnitude under a key that means nothing in other converters' files.
/// Those name their `general.type`.
pub(super) fn migrate(mut header: Header) -> Result<Header, Error> {
    let metadata = &mut header.metadata;
    let has = |key| metadata.starting_with(key).next().is_some();
    if has("general.type") || has("general.name") || !has("general.quantization_version") {
        return Ok(header);
    }
    let scaling = format!("{}.rope.scaling", metadata.get("general.architecture")?.unwrap_or(""));
    if metadata.get(&format!("{scaling}.type"))? == Some("yarn")
        && let Some(magnitude) = metadata.get::<f32>(&format!("{scaling}.yarn_attn_factor"))?
    {
        let factor = metadata.get(&format!("{scaling}.factor"))?.unwrap_or(1.0);
        metadata.set(format!("{scaling}.attn_factor"), magnitude / yarn_magnitude(factor));
    }
    Ok(header)
}

/// With Q8_0 in the place of FP8, which no kernel reads and which would otherwise take twice its room as BF16.
pub fn narrowed(header: &Header) -> Cow<'_, Header> {
    let mut narrowed = Cow::Borrowed(header);
    for (name, tensor) in &header.tensors {
        if tensor.is_from_fp8() && converted_format(name, tensor, Format::Q8_0) == Format::Q8_0 {
            narrowed.to_mut().tensors.insert(name.clone(), tensor.encoded(Format::Q8_0));
        }
    }
    narrowed
}

/// How the converted model's header will look. Its tensors cannot be read.
pub fn converted(header: &Header, target: Format) -> Header {
    let mut header = header.clone();
    for (name, tensor) in &mut header.tensors {
        let format = converted_format(name, tensor, target);
        if format != tensor.format {
            *tensor = Tensor::absent(&tensor.shape);
            tensor.format = format;
        }
    }
    header
}

/// The type that a tensor gets in a model converted to `target`.
fn converted_format(name: &str, tensor: &Tensor, target: Format) -> Format {
    // Routers, the weights of streams and a reranker's head decide between near ties, a table of experts has integers, and the others are
    // used as f32.
    let exact =
        ["ffn_gate_inp", "_fn.", "tid2eid", "conv1d", "norm", "_ape.", ".bias", "position_embd", "token_types", "cls."];
    if tensor.shape.len() < 2 || tensor.cols() == 1 || exact.iter().any(|part| name.contains(part)) {
        Format::F32
    } else if tensor.format == Format::MXFP4 && !target.is_float() {
        Format::MXFP4
    } else if !tensor.cols().is_multiple_of(target.block().0) {
        Format::F16
    } else if target == Format::Q4_0 && ["output.weight", "token_embd.weight"].contains(&name) {
        Format::Q8_0
    } else {
        target
    }
}

/// Calls `progress` with the bytes written and their total.
pub fn convert(header: &Header, target: Format, path: &Path, progress: &mut dyn FnMut(u64, u64)) -> Result<(), Error> {
    let model = Model::read(header)?;
    let mut metadata = header.metadata.clone();
    if let Some(folder) = &header.folder {
        vocab::describe(folder, model.vocab_size, &mut metadata)?;
    }
    // llama.cpp's numbers for a file's main type are not those of the tensor types.
    let file_type: u32 = match target {
        Format::Q8_0 => 7,
        Format::BF16 => 32,
        other => other as u32,
    };
    metadata.set("general.file_type", file_type);
    metadata.set("general.quantization_version", 2u32);

    let entry = |(name, tensor): (&String, &Tensor)| Entry {
        name: name.clone(),
        format: converted_format(name, tensor, target),
        shape: tensor.shape.clone(),
    };
    let entries: Vec<_> = header.tensors.iter().map(entry).collect();
    let sources = Sources::of(header.tensors.values());
    let fill = |entry: &Entry, rows: Range<usize>, bytes: &mut [u8]| {
        let tensor = &header.tensors[&entry.name];
        if entry.format == Format::MXFP4 {
            tensor.read(rows.start, bytes)?;
        } else {
            entry.format.encode(&tensor.floats(rows)?, bytes);
        }
        sources.verify()
    };
    gguf::write(path, &metadata, &entries, fill, progress)
}
