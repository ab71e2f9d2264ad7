//! `/metrics`, in Prometheus's text format.

use axum::http::header;
use axum::response::IntoResponse;
use prometheus::core::Collector;
use prometheus::{Counter, Gauge, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry, TextEncoder};
use strata_core::protocol::admin::{State, Status, Totals};

use crate::requests::Tally;

const STATES: [State; 5] = [State::Unloaded, State::Loading, State::Ready, State::Failed, State::Stopping];
const VALID: &str = "the metrics have valid names, each its own";

pub fn render(status: &Status, tally: &Tally) -> impl IntoResponse + use<> {
    let page = Page(Registry::new_custom(Some("strata".into()), None).expect(VALID));
    let states =
        IntGaugeVec::new(Opts::new("state", "1 for the state that the daemon is in."), &["state"]).expect(VALID);
    for state in STATES {
        states.with_label_values(&[state.name()]).set((state == status.state).into());
    }
    page.add(states);
    page.add(tally.outcomes.clone());
    page.add(tally.first_token_seconds.clone());
    page.counter("engine_starts_total", "Engine processes started.", status.starts);
    page.gauge("requests_running", "Requests that have a slot.", status.running.len() as u64);
    page.gauge("requests_waiting", "Requests that wait for a slot or for the engine.", status.queued as u64);

    let totals = status.totals;
    page.counter("prompt_tokens_total", "Tokens of prompts, cached ones included.", totals.prompt_tokens as u64);
    page.counter("cached_tokens_total", "Tokens of prompts that the prefix cache had.", totals.cached_tokens as u64);
    page.counter("generated_tokens_total", "Tokens generated.", totals.generated_tokens as u64);

    if !status.models.is_empty() {
        page.each_model(status);
    }

    let engine = status.engine.clone().unwrap_or_default();
    page.gauge("kv_bytes", "Memory of the KV cache.", engine.kv_bytes);
    page.gauge("prefix_cache_bytes", "Memory of cached prompts.", engine.prefix_cache_bytes);
    let tiers = engine.prefix_cache;
    page.gauge("prefix_cache_disk_bytes", "Disk space of cached prompts.", tiers.disk.map_or(0, |disk| disk.bytes));
    page.counter("prefix_cache_written_bytes_total", "What this engine has written there.", tiers.disk_written_bytes);
    page.counter("drafted_tokens_total", "Tokens that speculation guessed.", engine.drafted_tokens);
    page.counter("accepted_tokens_total", "Guesses that were right.", engine.accepted_tokens);
    if let Some(experts) = engine.experts {
        page.gauge("ram_experts", "Experts in RAM and not in VRAM.", experts.in_ram as u64);
        page.counter("expert_ram_hits_total", "Uses of such an expert.", experts.ram_hits);
        page.counter("expert_disk_hits_total", "Uses of an expert that was only on disk.", experts.disk_hits);
        page.counter("expert_read_bytes_total", "What the cache in RAM has read from disk.", experts.read_bytes);
    }
    if let Some(gpu) = engine.gpu {
        page.gauge("vram_used_bytes", "VRAM in use.", gpu.vram_used_bytes);
        page.gauge("cached_experts", "Experts in VRAM.", gpu.cached_experts as u64);
        page.counter("expert_hits_total", "Uses of an expert that was in VRAM.", gpu.hits);
        page.counter("expert_misses_total", "Uses of an expert that was not.", gpu.misses);
        page.counter("expert_uploads_total", "Experts brought into VRAM.", gpu.uploads);
    }
    page.finish()
}

/// Under llama-server's names, for dashboards that were made for it or for the Python server.
pub fn as_llama_cpp(status: &Status, tally: &Tally) -> impl IntoResponse + use<> {
    let page = Page(Registry::new());
    let ended = *tally.usage.lock().expect("no holder panics");
    page.gauge("llamacpp:requests_processing", "Requests that have a slot.", status.running.len() as u64);
    page.gauge("llamacpp:requests_deferred", "Requests that wait.", status.queued as u64);
    page.gauge("strata:model_loaded", "1 if the model is ready.", (status.state == State::Ready).into());
    page.counter(
        "strata:requests_total",
        "Requests that got a first token.",
        tally.first_token_seconds.get_sample_count(),
    );
    page.counter(
        "llamacpp:prompt_tokens_cached_total",
        "Tokens that the prefix cache had.",
        ended.cached_tokens as u64,
    );
    let prompt = (["prompt_tokens_total", "prompt_seconds_total", "prompt_tokens_seconds"], "reading prompts");
    let answer =
        (["tokens_predicted_total", "tokens_predicted_seconds_total", "predicted_tokens_seconds"], "generating");
    for ((names, work), tokens, ms) in [
        (prompt, ended.prompt_tokens - ended.cached_tokens, ended.prompt_ms),
        (answer, ended.generated_tokens, ended.generation_ms),
    ] {
        let [count, time, rate] = names.map(|name| format!("llamacpp:{name}"));
        page.counter(&count, &format!("Tokens of {work}."), tokens as u64);
        let seconds = Counter::new(time, format!("Seconds of {work}.")).expect(VALID);
        seconds.inc_by(ms / 1e3);
        page.add(seconds);
        let speed = Gauge::new(rate, format!("Tokens a second of {work}, on average.")).expect(VALID);
        speed.set(if ms > 0.0 { tokens as f64 * 1e3 / ms } else { 0.0 });
        page.add(speed);
    }
    page.finish()
}

/// The figures of one moment.
struct Page(Registry);

impl Page {
    fn finish(self) -> impl IntoResponse {
        let text = TextEncoder::new().encode_to_string(&self.0.gather()).expect(VALID);
        ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text)
    }

    fn each_model(&self, all: &Status) {
        let gauges = |name, help, labels: &[_]| IntGaugeVec::new(Opts::new(name, help), labels).expect(VALID);
        let counters = |name, help, labels: &[_]| IntCounterVec::new(Opts::new(name, help), labels).expect(VALID);
        let states = gauges("model_state", "1 for the state that a model is in.", &["model", "state"]);
        let requests = gauges("model_requests", "A model's requests that run or wait.", &["model", "state"]);
        let bytes = gauges("model_bytes", "A model's KV cache, cached prompts and VRAM.", &["model", "kind"]);
        let starts = counters("model_engine_starts_total", "Engine processes started for a model.", &["model"]);
        let tokens =
            counters("model_tokens_total", "A model's prompt, cached and generated tokens.", &["model", "kind"]);
        for (name, status) in &all.models {
            let name = name.as_str();
            for state in STATES {
                states.with_label_values(&[name, state.name()]).set((state == status.state).into());
            }
            for (state, count) in [("running", status.running.len()), ("waiting", status.queued)] {
                requests.with_label_values(&[name, state]).set(count as i64);
            }
            let engine = status.engine.clone().unwrap_or_default();
            let vram_bytes = engine.gpu.map_or(0, |gpu| gpu.vram_used_bytes);
            for (kind, count) in
                [("kv", engine.kv_bytes), ("prefix_cache", engine.prefix_cache_bytes), ("vram", vram_bytes)]
            {
                bytes.with_label_values(&[name, kind]).set(count.cast_signed());
            }
            starts.with_label_values(&[name]).inc_by(status.starts);
            let Totals { prompt_tokens, cached_tokens, generated_tokens } = status.totals;
            for (kind, count) in [("prompt", prompt_tokens), ("cached", cached_tokens), ("generated", generated_tokens)]
            {
                tokens.with_label_values(&[name, kind]).inc_by(count as u64);
            }
        }
        for gauge in [states, requests, bytes] {
            self.add(gauge);
        }
        self.add(starts);
        self.add(tokens);
    }

    fn add(&self, metric: impl Collector + 'static) {
        self.0.register(Box::new(metric)).expect(VALID);
    }

    fn counter(&self, name: &str, help: &str, value: u64) {
        let counter = IntCounter::new(name, help).expect(VALID);
        counter.inc_by(value);
        self.add(counter);
    }

    fn gauge(&self, name: &str, help: &str, value: u64) {
        let gauge = IntGauge::new(name, help).expect(VALID);
        gauge.set(value.cast_signed());
        self.add(gauge);
    }
}
