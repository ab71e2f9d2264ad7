//! Fields of other servers and other APIs. They would change the answer, so they are refused and never ignored.

use serde_json::json;

use super::field::Field;
use super::{CHAT, COMPLETION, COMPLETIONS, INFILL, MESSAGES, RESPONSES};
use crate::error::ApiError;

const SAMPLERS: &str = "use `temperature`, `top_p`, `top_k` or `min_p`";
const PENALTIES: &str = "use `repetition_penalty`";
pub const UNSTORED: &str = "send the whole history, or a `previous_response_id` to /v1/responses";

/// Fields that no route takes, the number at which they do nothing, and what to do instead.
const UNSUPPORTED: [(&str, f64, &str); 19] = [
    ("best_of n_cmpl num_return_sequences", 1.0, "ask /v1/chat/completions or /v1/completions for `n` answers"),
    ("use_beam_search include_stop_str_in_output no_stop_trim", 0.0, "leave it out"),
    ("length_penalty guidance_scale num_beams", 1.0, "leave it out"),
    ("min_tokens min_new_tokens ban_eos_token", 0.0, "`ignore_eos` keeps an answer from ending"),
    ("prompt_logprobs n_probs", 0.0, "use `logprobs`, and for the prompt's, `echo` in /v1/completions"),
    ("typical_p typical typ_p tfs tfs_z", 1.0, SAMPLERS),
    ("mirostat mirostat_mode xtc_probability dynatemp_range dynamic_temperature top_a", 0.0, SAMPLERS),
    ("epsilon_cutoff eta_cutoff smoothing_factor sampler_order", 0.0, SAMPLERS),
    ("dry_multiplier no_repeat_ngram_size", 0.0, PENALTIES),
    ("rep_pen", 1.0, PENALTIES),
    ("bad_words banned_strings banned_tokens allowed_token_ids negative_prompt", 0.0, "use `logit_bias`"),
    ("logits_processors custom_logit_processor", 0.0, "use `logit_bias`"),
    ("truncate_prompt_tokens", 0.0, "shorten the prompt"),
    (
        "grammar guided_grammar guided_regex guided_choice regex ebnf structural_tag stop_regex",
        0.0,
        "ask for a JSON schema",
    ),
    ("json_schema guided_json structured_outputs format", 0.0, "give the schema as the output format"),
    ("lora lora_path lora_request", 0.0, "merge the adapter into the model"),
    ("documents prompt_embeds", 0.0, "put the text in the prompt"),
    ("chat_template", 0.0, "start stratad with --chat-template FILE"),
    ("options", 0.0, "give each option as a field of the request"),
];

/// These do nothing at any number up to 0.
const OFF_UNLESS_POSITIVE: [&str; 3] = ["top_n_sigma", "nsigma", "adaptive_target"];

/// Fields that only some routes take.
const OWNED: [(&str, &[&str]); 11] = [
    ("input_prefix input_suffix input_extra n_indent", &[INFILL]),
    ("previous_response_id", &[RESPONSES]),
    ("echo suffix", &[COMPLETIONS]),
    ("n", &[CHAT, COMPLETIONS]),
    ("messages", &[CHAT, MESSAGES]),
    ("input", &[RESPONSES]),
    ("prompt", &[COMPLETIONS, COMPLETION, INFILL]),
    ("system instructions tools", &[CHAT, RESPONSES, MESSAGES]),
    ("logprobs", &[CHAT, COMPLETIONS]),
    ("top_logprobs", &[CHAT]),
    ("continue_final_message", &[CHAT, MESSAGES]),
];

pub fn refuse(request: &Field, route: &str) -> Result<(), ApiError> {
    for (keys, neutral, advice) in UNSUPPORTED {
        for key in keys.split(' ') {
            request.get(key).refuse(neutral, advice)?;
        }
    }
    for field in OFF_UNLESS_POSITIVE.map(|key| request.get(key)) {
        if field.value.as_f64().is_none_or(|number| number > 0.0) {
            field.refuse(0, SAMPLERS)?;
        }
    }
    for (keys, routes) in OWNED.into_iter().filter(|(_, routes)| !routes.contains(&route)) {
        let advice = format!("it is a field of {}", routes[0]);
        for key in keys.split(' ') {
            request.get(key).refuse(u8::from(key == "n"), &advice)?;
        }
    }
    for key in ["conversation", "background", "thread"] {
        request.get(key).refuse((), UNSTORED)?;
    }
    request.get("functions").refuse((), "use `tools`")?;
    request.get("function_call").get("name").refuse((), "use `tool_choice`")?;
    request.get("audio").refuse((), "this server answers in text")?;
    request.get("modalities").refuse(json!(["text"]), "this server answers in text")?;
    // Editors name llama.cpp's sampler for filling in, and would have no completions at all.
    if route != INFILL {
        request.get("samplers").refuse(0, SAMPLERS)?;
    }
    request.get("compaction").refuse((), "ask for a summary in a message")?;
    let is_continued = route == MESSAGES || request.get("continue_final_message").is_on()?;
    if request.get("add_generation_prompt").flag()? == Some(false) && !is_continued && route != COMPLETIONS {
        return Err(request.get("add_generation_prompt").error("can be false only with `continue_final_message`"));
    }
    Ok(())
}
