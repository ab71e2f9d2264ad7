use strata_core::protocol::admin::{State, Status, Totals};
use strata_core::protocol::engine::{CacheTiers, CardStats, EngineStats, GpuStats};
use strata_core::system::terminal::{describe, size};

use super::Output;
use crate::daemon::Daemon;
use crate::error::Error;

pub async fn run(daemon: &Daemon, output: Output) -> Result<(), Error> {
    let status = daemon.status().await?;
    output.show(&status, lines(&status))
}

pub fn lines(status: &Status) -> impl Iterator<Item = String> {
    rows(status).into_iter().filter_map(|(name, text)| Some(format!("{name:<11}{}", text?)))
}

fn rows(status: &Status) -> Vec<(&str, Option<String>)> {
    let Status { address, pid, starts, parallel, queued, .. } = status;
    let Totals { prompt_tokens, cached_tokens, generated_tokens } = status.totals;
    let stats = status.engine.as_ref();
    let gpu = stats.and_then(|stats| stats.gpu.as_ref());
    let key = if status.api_key { ", with an API key" } else { "" };
    let engine = match status.engine_pid {
        _ if !status.models.is_empty() => {
            format!("{} engines", status.models.values().flat_map(|model| model.engine_pid).count())
        }
        Some(pid) => format!("engine {pid}"),
        None => "no engine".into(),
    };
    let caches = stats.map(|stats| (size(stats.kv_bytes), size(stats.prefix_cache_bytes)));
    let cards = gpu.iter().filter(|gpu| gpu.cards.len() > 1).flat_map(|gpu| &gpu.cards);
    let mut rows = vec![
        ("state", Some(status.state.name().into())),
        ("progress", status.progress.as_ref().map(describe)),
        (
            if status.models.is_empty() { "model" } else { "default" },
            Some(status.model.clone()).filter(|name| !name.is_empty()),
        ),
        ("context", status.max_context.map(|tokens| format!("{tokens} tokens"))),
        ("address", Some(format!("http://{address}{key}"))),
        ("processes", Some(format!("daemon {pid}, {engine}; engine starts: {starts}"))),
        ("device", status.device.clone()),
        ("requests", Some(format!("{} of {parallel} running, {queued} waiting", status.running.len()))),
        ("tokens", Some(format!("{prompt_tokens} in ({cached_tokens} cached), {generated_tokens} out"))),
        ("caches", caches.map(|(kv, prefixes)| format!("{kv} of KV, {prefixes} of prefixes"))),
        ("prefixes", stats.map(|stats| tiers(stats.prefix_cache))),
        (
            "drafts",
            stats
                .filter(|stats| stats.drafted_tokens > 0)
                .map(|stats| format!("{} of {} tokens were right", stats.accepted_tokens, stats.drafted_tokens)),
        ),
        ("VRAM", gpu.map(|gpu| format!("{} of {}", size(gpu.vram_used_bytes), size(gpu.vram_total_bytes)))),
        ("experts", stats.and_then(experts)),
        ("per token", gpu.map(gpu_calls)),
    ];
    rows.extend(cards.map(|stats| ("card", Some(card(stats)))));
    rows.push(("last error", status.last_error.clone()));
    rows.extend(status.models.values().map(|status| ("model", Some(one_of_several(status)))));
    rows
}

fn one_of_several(status: &Status) -> String {
    let detail = match status.state {
        State::Ready => status
            .device
            .as_ref()
            .map(|device| format!("{} running, {} waiting, on {device}", status.running.len(), status.queued)),
        State::Loading => status.progress.as_ref().map(describe),
        State::Failed => status.last_error.clone(),
        State::Unloaded | State::Stopping => None,
    };
    let detail = detail.map_or(String::new(), |detail| format!("; {detail}"));
    format!("{}: {}{detail}", status.model, status.state.name())
}

fn card(card: &CardStats) -> String {
    let CardStats { name, first_layer, last_layer, cached_experts, total_experts, .. } = card;
    let vram = format!("{} of {}", size(card.vram_used_bytes), size(card.vram_total_bytes));
    let experts =
        if *total_experts > 0 { format!(", {cached_experts} of {total_experts} experts") } else { String::new() };
    format!("{name}: layers {first_layer} to {last_layer}, {vram}{experts}")
}

fn tiers(tiers: CacheTiers) -> String {
    let mut parts = Vec::new();
    for (place, tier) in [("in VRAM", tiers.vram), ("in RAM", Some(tiers.ram)), ("on disk", tiers.disk)] {
        if let Some(tier) = tier {
            parts.push(format!("{} of {} {place}", size(tier.bytes), size(tier.max_bytes)));
        }
    }
    if tiers.disk.is_some() {
        parts.push(format!("{} written", size(tiers.disk_written_bytes)));
    }
    parts.join(", ")
}

fn experts(stats: &EngineStats) -> Option<String> {
    let gpu = stats.gpu.as_ref().filter(|gpu| gpu.total_experts > 0);
    let host = stats.experts.unwrap_or_default();
    let uses = gpu.map_or(host.ram_hits + host.disk_hits, |gpu| gpu.hits + gpu.misses);
    let tier = |place: String, hits: u64| match uses {
        0 => place,
        _ => format!("{place}, hit rate {:.1}%", 100.0 * hits as f64 / uses as f64),
    };
    let mut parts = Vec::new();
    if let Some(gpu) = gpu {
        parts.push(tier(format!("{} of {} in VRAM", gpu.cached_experts, gpu.total_experts), gpu.hits));
    }
    if host.in_ram > 0 {
        parts.push(tier(format!("{} in RAM", host.in_ram), host.ram_hits));
    }
    if host.on_disk > 0 {
        parts.push(tier(format!("{} on disk", host.on_disk), host.disk_hits));
    }
    if host.read_bytes > 0 {
        parts.push(format!("{} read", size(host.read_bytes)));
    }
    (!parts.is_empty()).then(|| parts.join("; "))
}

fn gpu_calls(GpuStats { launches_per_step, syncs_per_step, .. }: &GpuStats) -> String {
    format!("{launches_per_step} launches, {syncs_per_step} synchronizations")
}
