//! The engine's settings as people type them. An error says what would have been right.

use super::engine::{Bypass, Device, ExpertCache, KvFormat, RopeKind, Speculation};

const MAX_SIZE_BYTES: u64 = 1 << 60;

pub const ISAS: [&str; 7] = ["auto", "avx512-vnni", "avx512", "avx2-vnni", "avx2", "neon", "portable"];

#[derive(Debug, Clone)]
pub struct Kv {
    pub format: KvFormat,
    /// The format that was asked for and does not exist here.
    pub replaces: Option<String>,
}

pub fn kv(text: &str) -> Result<Kv, &'static str> {
    let (format, replaces) = match text.to_lowercase().as_str() {
        "f16" | "fp16" => (KvFormat::F16, None),
        "f32" | "fp32" => (KvFormat::F32, None),
        "int8" | "q8_0" => (KvFormat::Int8, None),
        "q4_0" | "k8v4" => (KvFormat::Int8, Some(text.into())),
        _ => return Err("use f16, f32 or int8"),
    };
    Ok(Kv { format, replaces })
}

pub fn device(text: &str) -> Result<Device, &'static str> {
    let advice = "use auto, cpu, cuda, vulkan, cuda:N or vulkan:N, or for several cards cuda:N,M";
    let text = text.to_lowercase();
    let mut name = text.as_str();
    let mut numbers = Vec::new();
    if let Some((api, list)) = text.split_once(':') {
        name = api;
        for number in list.split(',') {
            numbers.push(number.trim().trim_start_matches(&format!("{api}:")).parse().map_err(|_| advice)?);
        }
    }
    match name {
        "auto" if numbers.is_empty() => Ok(Device::Auto),
        "cpu" if numbers.is_empty() => Ok(Device::Cpu),
        "cuda" => Ok(Device::Cuda(numbers)),
        "vulkan" => Ok(Device::Vulkan(numbers)),
        _ => Err(advice),
    }
}

pub fn bypass(text: &str) -> Result<Bypass, &'static str> {
    match text.trim().to_lowercase().replace('_', "-").as_str() {
        "graphs" => Ok(Bypass::Graphs),
        "pinning" => Ok(Bypass::Pinning),
        "tensor-cores" => Ok(Bypass::TensorCores),
        _ => Err("use graphs, pinning or tensor-cores"),
    }
}

pub fn rope_kind(text: &str) -> Result<RopeKind, &'static str> {
    match text.to_lowercase().as_str() {
        "none" => Ok(RopeKind::None),
        "linear" => Ok(RopeKind::Linear),
        "yarn" => Ok(RopeKind::Yarn),
        _ => Err("use yarn, linear or none"),
    }
}

pub fn speculation(text: &str) -> Result<Speculation, &'static str> {
    match text.to_lowercase().as_str() {
        "auto" => Ok(Speculation::Auto),
        "off" => Ok(Speculation::Off),
        "lookup" => Ok(Speculation::Lookup),
        "mtp" => Ok(Speculation::Mtp),
        _ => Err("use auto, off, lookup or mtp"),
    }
}

pub fn expert_cache(text: &str) -> Result<ExpertCache, &'static str> {
    match (text.to_lowercase().as_str(), text.parse()) {
        ("auto", _) => Ok(ExpertCache::Auto),
        ("off", _) | (_, Ok(0)) => Ok(ExpertCache::Off),
        (_, Ok(count)) => Ok(ExpertCache::Experts(count)),
        _ => size(text).map(ExpertCache::Bytes).map_err(|_| "use auto, off, a count of experts, or a size such as 8G"),
    }
}

/// In bytes. `G`, `GB` and `GiB` are all powers of 1,024, as memory is sold. A bare number could be bytes or MiB.
pub fn size(text: &str) -> Result<u64, &'static str> {
    let mut text = text.trim().trim_start_matches('+').to_owned();
    if text.starts_with('.') {
        text.insert(0, '0');
    }
    match parse_size::Config::new().with_binary().parse_size(&text) {
        Ok(0) => Ok(0),
        Ok(bytes @ ..MAX_SIZE_BYTES) if text.ends_with(char::is_alphabetic) => Ok(bytes),
        _ => Err("use a size such as 512M or 1.5G"),
    }
}

/// A `k` is 1,024 of them and an `M` 1,024 of those, as contexts are counted.
pub fn tokens(text: &str) -> Result<u32, &'static str> {
    let text = text.trim();
    let (count, unit) = match text.char_indices().last() {
        Some((at, 'k' | 'K')) => (&text[..at], 1 << 10),
        Some((at, 'm' | 'M')) => (&text[..at], 1 << 20),
        _ => (text, 1),
    };
    let tokens = count.trim_end().parse::<u32>().ok().and_then(|count| count.checked_mul(unit));
    tokens.filter(|&tokens| tokens >= 2).ok_or("use a number of tokens from 2, such as 32768 or 32k")
}
