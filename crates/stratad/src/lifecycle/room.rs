//! One budget of RAM and VRAM for all of the daemon's engines: each one's share, and which gives way to the next.

use std::time::Duration;

use strata_core::engine::MemoryNeed;
use strata_core::protocol::engine::{EngineConfig, NeighbourVram};
use strata_core::protocol::runtime;
use strata_core::system::memory::{self, Available, Promise};
use strata_core::system::terminal::size;
use tokio::time::{sleep, timeout};

use super::reservation::{Neighbour, neighbours};
use super::{Handle, Models, Request};
use crate::progress::Reporter;
use crate::setup::Model;

const POLL: Duration = Duration::from_millis(50);
const EXIT_LIMIT: Duration = Duration::from_secs(2 * 60);

/// What an engine holds, or may come to hold.
#[derive(Clone, Copy)]
pub struct Share {
    pub ram_bytes: u64,
    pub vram: NeighbourVram,
    pub is_ending: bool,
}

impl Models {
    /// Whether an engine has to leave memory for others.
    pub(super) fn is_shared(&self) -> bool {
        let settings = self.settings();
        settings.has_several && settings.max_loaded != Some(1)
    }

    pub(super) fn vram(&self) -> NeighbourVram {
        let loaded = self.loaded();
        NeighbourVram {
            claimed_bytes: loaded.iter().map(|(_, share)| share.vram.claimed_bytes).sum(),
            unused_bytes: loaded.iter().map(|(_, share)| share.vram.unused_bytes).sum(),
        }
    }

    /// Unloads others until the model has room, and they have no more than `max_vram_bytes`. Call it with the turn.
    pub(super) async fn make_room(
        &self,
        model: &Model,
        max_vram_bytes: u64,
        reporter: &mut Reporter,
    ) -> Result<(), String> {
        loop {
            let mut loaded = self.loaded();
            let is_full = self.settings().max_loaded.is_some_and(|max| loaded.len() >= max.into());
            if self.vram().claimed_bytes > max_vram_bytes {
                loaded.retain(|(_, share)| share.vram.claimed_bytes > 0);
            } else if loaded.is_empty() || !(is_full || self.lacks_ram(model.need)) {
                return Ok(());
            }
            loaded.sort_by_cached_key(|(other, share)| {
                let counts = other.traffic.counts();
                (!share.is_ending, counts.places > 0, counts.last_use)
            });
            let (other, share) = loaded.remove(0);
            let name = other.status().model;
            reporter.stage(&format!("waiting for {name} to make room"));
            let gone = other.until(|status| status.engine_pid.is_none());
            if share.is_ending {
                timeout(EXIT_LIMIT, gone).await.map_err(|_| format!("the engine of {name} does not exit"))?;
                continue;
            }
            let another_is_idle = async {
                while loaded.iter().all(|(other, _)| other.traffic.counts().places > 0) {
                    sleep(POLL).await;
                }
            };
            tokio::select! {
                biased;
                // After a crash its requests wait for the turn, so they would never end.
                () = gone => {}
                _closed = other.traffic.close() => {
                    tracing::info!("unloading {name}, to make room for {}", model.name);
                    let unloaded = other.ask(Request::Unload { force: false }).await;
                    unloaded.map_err(|error| format!("{name} did not make room: {error}"))?;
                }
                () = another_is_idle => {}
            }
        }
    }

    /// The RAM that the model's engine is going to take.
    pub(super) fn ram_share(&self, model: &Model, promises: &[Promise], enforced: bool) -> Result<u64, String> {
        let need = model.need;
        let Some(available) = self.available_ram(promises) else { return Ok(need.wanted_bytes) };
        if enforced && need.required_bytes > available.bytes {
            let promised = match available.promised_bytes {
                0 => String::new(),
                bytes => format!(", after {} that other engines have reserved", size(bytes)),
            };
            return Err(format!(
                "{} needs {} of memory, but only {} is available {}{promised}; free some, or pass --no-memory-check",
                model.name,
                size(need.required_bytes),
                size(available.bytes),
                available.place,
            ));
        }
        if self.is_shared() {
            return Ok(shared(need, available.bytes));
        }
        Ok(if need.wanted_bytes <= available.bytes {
            need.wanted_bytes
        } else {
            with_some_experts(need.required_bytes, available.bytes)
        })
    }

    /// Holds an engine to its share of the RAM, and to the VRAM that the others leave.
    pub(super) fn bound(&self, mut config: EngineConfig, ram_bytes: u64) -> EngineConfig {
        let settings = self.settings();
        config.ram_limit_bytes = settings.ram_limit;
        if self.is_shared() {
            let vram = self.vram();
            let left = settings.engine_flags.vram_limit.map(|limit| limit.saturating_sub(vram.claimed_bytes));
            config.vram_limit_bytes = left.into_iter().chain(config.vram_limit_bytes).min();
            config.ram_limit_bytes = Some(ram_bytes);
            config.neighbours = Some(vram);
        }
        config
    }

    fn loaded(&self) -> Vec<(Handle, Share)> {
        let all = self.roster.borrow().all.clone();
        all.into_iter().filter_map(|model| model.share().map(|share| (model, share))).collect()
    }

    fn shared_ram_bytes(&self) -> u64 {
        self.loaded().iter().map(|(_, share)| share.ram_bytes).sum()
    }

    fn available_ram(&self, promises: &[Promise]) -> Option<Available> {
        let promised_bytes = self.shared_ram_bytes();
        let limited = self.settings().ram_limit.map(|limit| Available {
            bytes: limit.saturating_sub(promised_bytes),
            promised_bytes,
            place: "under --ram-limit".into(),
        });
        limited.into_iter().chain(memory::available(promises)).min_by_key(|available| available.bytes)
    }

    /// Whether the model would do better without the others.
    fn lacks_ram(&self, need: MemoryNeed) -> bool {
        let engines = runtime::folder().and_then(|folder| neighbours(&folder)).unwrap_or_default();
        let promises = Vec::from_iter(engines.into_iter().filter_map(Neighbour::promise));
        let Some(available) = self.available_ram(&promises) else { return false };
        best_fit(need, available.bytes) < best_fit(need, available.bytes + self.shared_ram_bytes())
    }
}

/// The model with its experts and its assured context, or without the experts, or without either.
fn best_fit(need: MemoryNeed, available_bytes: u64) -> Option<u64> {
    let sizes = [need.wanted_bytes + need.context_bytes, need.required_bytes + need.context_bytes, need.required_bytes];
    sizes.into_iter().find(|&bytes| bytes <= available_bytes)
}

/// Experts that do not all fit take most of what is spare, but leave room for a small model.
fn with_some_experts(least_bytes: u64, available_bytes: u64) -> u64 {
    least_bytes + available_bytes.saturating_sub(least_bytes) / 8 * 7
}

/// Half of what is spare goes to longer contexts and cached prompts, and half stays for the next model.
fn shared(need: MemoryNeed, available_bytes: u64) -> u64 {
    let least_bytes = best_fit(need, available_bytes).unwrap_or(need.required_bytes);
    if least_bytes < need.wanted_bytes {
        return with_some_experts(least_bytes, available_bytes);
    }
    least_bytes + (available_bytes.saturating_sub(least_bytes) / 2).min(need.max_extra_bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;
    const GIB: u64 = 1 << 30;
    const CODER: MemoryNeed =
        MemoryNeed { required_bytes: 5 * GIB, wanted_bytes: 52 * GIB, context_bytes: GIB, max_extra_bytes: 35 * GIB };
    const EMBEDDER: MemoryNeed =
        MemoryNeed { required_bytes: 200 * MIB, wanted_bytes: 200 * MIB, context_bytes: MIB, max_extra_bytes: 7 * MIB };

    #[test]
    fn a_large_model_and_an_embedder_stay_side_by_side_whichever_comes_first() {
        for total in [30 * GIB, 61 * GIB] {
            for [first, second] in [[CODER, EMBEDDER], [EMBEDDER, CODER]] {
                let left = total - shared(first, total);
                assert_eq!(best_fit(second, left), best_fit(second, total));
                assert!(shared(second, left) <= left);
            }
        }
        assert_eq!(shared(CODER, 61 * GIB), 57 * GIB);
    }

    #[test]
    fn a_second_large_model_takes_the_place_of_the_first_rather_than_read_from_disk() {
        let total = 70 * GIB;
        assert!(best_fit(CODER, total - shared(CODER, total)) < best_fit(CODER, total));
    }
}
