//! What this machine can run.

use std::collections::BTreeMap;

use strata_core::engine::{MemoryNeed, memory_need};
use strata_core::hub::inventory;
use strata_core::model::{MtpSource, find_mtp};
use strata_core::protocol::admin::Status;
use strata_core::protocol::engine::EngineConfig;
use strata_core::system::terminal::size;
use strata_core::system::{memory, physical_cores};
use strata_kernels::Isa;

use super::Finding;
use crate::commands::list;

/// About what the default model takes, as downloaded and as converted.
const LOW_DISK_BYTES: u64 = 5 << 30;

pub fn cpu() -> Finding {
    let isa = Isa::available()[0].name();
    let text = format!("{} cores, {isa} kernels", physical_cores());
    match isa {
        "portable" => {
            Finding::warning("CPU", text, "these are slow; in a virtual machine, pass the host's AVX2 through")
        }
        _ => Finding::ok("CPU", text),
    }
}

/// Also returns what a model could have, which includes the memory of the engines that it would replace.
pub fn memory(daemons: &[Status]) -> (Finding, u64) {
    let Some(available) = memory::available(&[]) else {
        return (Finding::problem("memory", "/proc/meminfo cannot be read", "mount /proc"), 0);
    };
    let engines = daemons.iter().filter_map(|daemon| daemon.engine_pid);
    let held_bytes = engines.filter_map(memory::resident).map(|resident| resident.anonymous).sum();
    let held = if held_bytes > 0 { format!(", and {} in running engines", size(held_bytes)) } else { String::new() };
    let text = format!("{} available {}{held}", size(available.bytes), available.place);
    (Finding::ok("memory", text), available.bytes + held_bytes)
}

pub fn disk() -> Finding {
    match inventory::room() {
        Ok((cache, free_bytes)) => {
            let free = free_bytes.map_or("an unknown amount".into(), size);
            let text = format!("{free} free in {}", cache.display());
            match free_bytes {
                Some(..LOW_DISK_BYTES) => {
                    Finding::warning("disk", text, "`strata rm` a model, or set HF_HOME elsewhere")
                }
                _ => Finding::ok("disk", text),
            }
        }
        Err(error) => Finding::problem("disk", error.to_string(), "or name models by their paths"),
    }
}

/// On the CPU, as the admission check judges it with the default settings.
pub fn models(available_bytes: u64, daemons: &[Status]) -> Vec<Finding> {
    let judge = |model: &list::Listed| {
        let Some(header) = &model.header else {
            return Some(Finding::warning(
                "model",
                format!("{} is unfinished", model.name),
                "`strata pull` completes it",
            ));
        };
        let MemoryNeed { required_bytes, wanted_bytes, .. } =
            memory_need(header, &EngineConfig::new(&model.name)).ok()?;
        let text = |verdict, bytes| format!("{} needs {}{verdict}", model.name, size(bytes));
        let remedy = "free some memory, or take a smaller quant";
        Some(if wanted_bytes <= available_bytes {
            Finding::ok("model", text(", and fits", wanted_bytes))
        } else if required_bytes <= available_bytes {
            Finding::warning("model", text(", so its experts would be read from disk", wanted_bytes), remedy)
        } else {
            Finding::warning("model", text(" at the least, and does not fit", required_bytes), remedy)
        })
    };
    let models = list::models().unwrap_or_default();
    let mut findings = Vec::from_iter(models.iter().filter_map(judge));

    let mut advice = BTreeMap::new();
    for model in &models {
        if let (Some(header), Some(path)) = (&model.header, &model.path)
            && let MtpSource::Lacking(text) = find_mtp(header, path.as_ref())
        {
            advice.insert(&model.name, text);
        }
    }
    let models =
        daemons.iter().flat_map(|status| status.models.values().chain(status.models.is_empty().then_some(status)));
    advice.extend(models.filter_map(|status| Some((&status.model, status.advice.clone()?))));
    for (name, text) in advice {
        findings.push(Finding::warning("drafts", format!("{name} could answer sooner"), &text));
    }
    findings
}
