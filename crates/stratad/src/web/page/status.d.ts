// The parts of the daemon's answers that the page reads.

export interface Status {
  state: string;
  model: string;
  purpose: string | null;
  images: boolean;
  pid: number;
  starts: number;
  last_error: string | null;
  progress: { stage: string; done_bytes: number; total_bytes: number } | null;
  device: string | null;
  parallel: number;
  running: { prompt_tokens: number; read_tokens: number; generated_tokens: number }[];
  queued: number;
  totals: { prompt_tokens: number; cached_tokens: number; generated_tokens: number };
  engine: Engine | null;
  models?: Record<string, Status>;
}

export interface Engine {
  kv_bytes: number;
  prefix_cache_bytes: number;
  prefix_cache: { disk: { bytes: number } | null };
  gpu: {
    vram_used_bytes: number;
    cached_experts: number;
    hits: number;
    misses: number;
    cards: { name: string; vram_used_bytes: number }[];
  } | null;
  experts: { on_disk: number } | null;
}

export interface Strata {
  ram_bytes: number;
  mapped_bytes: number;
  expert_use: number[][];
}

export interface LoggedRequest {
  time: string;
  route: string;
  model?: string;
  outcome: string;
  error: { code: string; message: string } | null;
  duration_ms: number;
  generation_ms: number;
  prompt_tokens: number;
  cached_tokens: number;
  generated_tokens: number;
}
