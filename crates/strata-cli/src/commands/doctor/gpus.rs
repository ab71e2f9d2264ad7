//! The cards that CUDA and Vulkan offer, and why one that is plugged in is missing.

use std::fs;

use strata_core::system::terminal::size;
use strata_kernels::DeviceError;
use strata_kernels::gpu::{Api, vulkan};

use super::Finding;

const NVIDIA: &str = "0x10de";
const AMD: &str = "0x1002";
const INTEL: &str = "0x8086";
const CUDA_REMEDY: &str =
    "Strata needs a GTX 16, an RTX 20 or newer, and NVIDIA's driver 535 or newer; reboot after installing it";
const VULKAN_REMEDY: &str = "install libvulkan1 and a recent mesa-vulkan-drivers, and join the group `render`";

/// A finding for each card of each API.
pub fn findings() -> Vec<Finding> {
    let mut findings = Vec::new();
    let mut reasons = Vec::new();
    let numbers = match Api::Cuda.numbers() {
        Ok(numbers) if numbers.len() > 1 => numbers.into_iter().map(Some).collect(),
        _ => vec![None],
    };
    for number in numbers {
        match describe(Api::Cuda, number) {
            Ok(text) => findings.push(Finding::ok("GPU", text)),
            Err(error) if is_plugged_in(NVIDIA) => findings.push(Finding::warning("GPU", error.0, CUDA_REMEDY)),
            Err(error) => reasons.push(error.0),
        }
    }

    let listed = vulkan::Library::load().and_then(|library| library.cards());
    let cards = listed.as_deref().unwrap_or_default();
    findings.extend(cards.iter().map(vulkan_card));
    if cards.iter().all(|card| card.kind == vulkan::Kind::Software) {
        let reason = listed.err().map_or("Vulkan has only software".into(), |error| error.0);
        if is_plugged_in(AMD) || is_plugged_in(INTEL) {
            findings.push(Finding::warning(
                "GPU",
                format!("one from AMD or Intel is not used: {reason}"),
                VULKAN_REMEDY,
            ));
        } else {
            reasons.push(reason);
        }
    }
    if findings.is_empty() {
        findings.push(Finding::ok("GPU", format!("none, so models run on the CPU: {}", reasons.join(", and "))));
    }
    findings
}

fn vulkan_card(card: &vulkan::CardInfo) -> Finding {
    let label = format!("vulkan:{}", card.number);
    if let Some(reason) = card.why_unusable() {
        return Finding::warning("GPU", format!("{label}: {reason}"), VULKAN_REMEDY);
    }
    match card.why_passed_over().map_or_else(|| describe(Api::Vulkan, Some(card.number)), Ok) {
        Ok(text) => Finding::ok("GPU", format!("{label}: {text} ({})", card.driver)),
        Err(error) => Finding::warning("GPU", format!("{label}: {error}"), VULKAN_REMEDY),
    }
}

fn describe(api: Api, number: Option<usize>) -> Result<String, DeviceError> {
    let card = api.open(number, &[])?;
    let free = size(card.free_bytes() as u64);
    let total = size(card.limits().total_bytes as u64);
    Ok(format!("{}, with {free} of {total} free", card.limits().name))
}

fn is_plugged_in(vendor: &str) -> bool {
    let starts = |path, start| fs::read_to_string(path).is_ok_and(|text| text.starts_with(start));
    let mut devices = fs::read_dir("/sys/bus/pci/devices").into_iter().flatten().flatten().map(|entry| entry.path());
    devices.any(|device| starts(device.join("vendor"), vendor) && starts(device.join("class"), "0x03"))
}
