//! `/metrics`, in Prometheus's text format.

use std::fmt::{Display, Write};

use axum::http::header;
use axum::response::IntoResponse;
use strata_core::protocol::admin::{Outcome, State, Status};

use crate::requests::{FIRST_TOKEN_BOUNDS, Tally};

const STATES: [State; 5] = [State::Unloaded, State::Loading, State::Ready, State::Failed, State::Stopping];

pub fn render(status: &Status, tally: &Tally) -> impl IntoResponse + use<> {
    let mut page = Page::default();
    page.family("state", "gauge", "1 for the state that the daemon is in.");
    for state in STATES {
        page.sample(&format!("state{{state=\"{}\"}}", state.name()), u8::from(state == status.state));
    }
    page.single("engine_starts_total", "Engine processes started.", status.starts);
    page.family("requests_total", "counter", "POST requests that have ended.");
    for outcome in [Outcome::Ok, Outcome::Error, Outcome::Disconnected] {
        page.sample(&format!("requests_total{{outcome=\"{}\"}}", outcome.name()), tally.outcomes[outcome as usize]);
    }
    page.single("requests_running", "Requests that have a slot.", status.running.len());
    page.single("requests_waiting", "Requests that wait for a slot or for the engine.", status.queued);
    page.single("prompt_tokens_total", "Tokens of prompts, cached ones included.", status.totals.prompt_tokens);
    page.single("cached_tokens_total", "Tokens of prompts that the prefix cache had.", status.totals.cached_tokens);
    page.single("generated_tokens_total", "Tokens generated.", status.totals.generated_tokens);

    page.family("first_token_seconds", "histogram", "From a request's arrival to its first token.");
    for (bound, count) in FIRST_TOKEN_BOUNDS.iter().zip(tally.first_tokens_within) {
        page.sample(&format!("first_token_seconds_bucket{{le=\"{bound}\"}}"), count);
    }
    page.sample("first_token_seconds_bucket{le=\"+Inf\"}", tally.first_tokens);
    page.sample("first_token_seconds_sum", tally.first_token_seconds);
    page.sample("first_token_seconds_count", tally.first_tokens);

    let engine = status.engine.clone().unwrap_or_default();
    page.single("kv_bytes", "Memory of the KV cache.", engine.kv_bytes);
    page.single("prefix_cache_bytes", "Memory of cached prompts.", engine.prefix_cache_bytes);
    page.single("drafted_tokens_total", "Tokens that speculation guessed.", engine.drafted_tokens);
    page.single("accepted_tokens_total", "Guesses that were right.", engine.accepted_tokens);
    if let Some(gpu) = engine.gpu {
        page.single("vram_used_bytes", "VRAM in use.", gpu.vram_used_bytes);
        page.single("cached_experts", "Experts in VRAM.", gpu.cached_experts);
        page.single("expert_hits_total", "Uses of an expert that was in VRAM.", gpu.hits);
        page.single("expert_misses_total", "Uses of an expert that was not.", gpu.misses);
        page.single("expert_uploads_total", "Experts brought into VRAM.", gpu.uploads);
    }
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], page.0)
}

#[derive(Default)]
struct Page(String);

impl Page {
    fn family(&mut self, name: &str, kind: &str, help: &str) {
        let _infallible = writeln!(self.0, "# HELP strata_{name} {help}\n# TYPE strata_{name} {kind}");
    }

    fn sample(&mut self, series: &str, value: impl Display) {
        let _infallible = writeln!(self.0, "strata_{series} {value}");
    }

    fn single(&mut self, name: &str, help: &str, value: impl Display) {
        self.family(name, if name.ends_with("_total") { "counter" } else { "gauge" }, help);
        self.sample(name, value);
    }
}
