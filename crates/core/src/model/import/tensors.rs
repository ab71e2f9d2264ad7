//! A checkpoint's tensors under GGUF's names and in GGUF's order. Nothing is read: each becomes a view.

use std::collections::BTreeMap;

use super::settings::rope_divisors;
use super::{Config, Import, Names};
use crate::store::{Edit, Error, Tensor, tensor_name};
use crate::vision::encoder_part;

const TENSORS: Names = &[
    ("embed_tokens", "token_embd"),
    ("lm_head", "output"),
    ("norm", "output_norm"),
    ("input_layernorm", "attn_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_proj.bias", "attn_q.bias"),
    ("self_attn.k_proj.bias", "attn_k.bias"),
    ("self_attn.v_proj.bias", "attn_v.bias"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
    ("mlp.gate", "ffn_gate_inp"),
    ("mlp.experts.gate_proj", "ffn_gate_exps"),
    ("mlp.experts.up_proj", "ffn_up_exps"),
    ("mlp.experts.down_proj", "ffn_down_exps"),
    ("mlp.experts.gate_up_proj", "ffn_gate_up_exps"),
    ("mlp.shared_expert.gate_proj", "ffn_gate_shexp"),
    ("mlp.shared_expert.up_proj", "ffn_up_shexp"),
    ("mlp.shared_expert.down_proj", "ffn_down_shexp"),
    ("mlp.shared_expert_gate", "ffn_gate_inp_shexp"),
];

/// Of the encoders that Strata does not run.
const OTHER_PARTS: [&str; 5] =
    ["vision_tower.", "embed_vision.", "multi_modal_projector.", "audio_tower.", "embed_audio."];

impl Import {
    /// Takes all stored tensors, by the family's own names or else the common ones. Names are without their numbers:
    /// the tensors of single experts and shards are joined. GGUF keeps all of `mtp.*` in one more layer.
    pub fn rename(&mut self, own: &[Names]) -> Result<(), Error> {
        let layers = self.config.size("num_hidden_layers")?;
        let mtp_layers = usize::from(self.config.get::<u8>("num_nextn_predict_layers")?.unwrap_or(0));
        let mut numbered: BTreeMap<_, BTreeMap<usize, Tensor>> = BTreeMap::new();
        for (name, tensor) in std::mem::take(&mut self.stored.tensors) {
            let is_other = OTHER_PARTS.iter().any(|part| name.trim_start_matches("model.").starts_with(part));
            if is_other || encoder_part(&name).is_some() || name.ends_with(".inv_freq") {
                continue;
            }
            let mut parsed = StoredName::parse(name.trim_start_matches("mtp."));
            // Some families keep their MTP layers after the others.
            if parsed.layer.is_some_and(|layer| (layers..layers + mtp_layers).contains(&layer)) {
                continue;
            }
            if name.starts_with("mtp.") {
                match parsed.layer {
                    _ if self.family.mtp_head.is_none() => continue,
                    Some(1..) => continue,
                    Some(0) => {}
                    None => parsed.stem.insert_str(0, "mtp."),
                }
                parsed.layer = Some(layers);
            }
            let mut names = own.iter().copied().flatten().chain(TENSORS);
            let Some(&(_, stem)) = names.find(|(from, _)| *from == parsed.stem) else {
                return Err(Error::unknown_tensor(&name));
            };
            numbered.entry((parsed.layer, stem)).or_default().insert(parsed.part, tensor);
        }
        for ((layer, stem), parts) in numbered {
            let whole = join(parts).ok_or_else(|| self.misshapen(layer, stem))?;
            self.tensors.insert((layer, stem), whole);
        }
        Ok(())
    }

    /// Replaces each layer's tensor of this name by a view of it. `None` says that its shape does not allow that.
    pub fn arrange(
        &mut self,
        stem: &'static str,
        view: impl Fn(&Config, Tensor) -> Result<Option<Tensor>, Error>,
    ) -> Result<(), Error> {
        self.split(stem, [stem], |config, tensor| Ok(view(config, tensor)?.map(|view| [view])))
    }

    /// As [`Import::arrange`], into several.
    pub fn split<const N: usize>(
        &mut self,
        stem: &'static str,
        into: [&'static str; N],
        views: impl Fn(&Config, Tensor) -> Result<Option<[Tensor; N]>, Error>,
    ) -> Result<(), Error> {
        for (layer, tensor) in self.take(stem) {
            let views = views(&self.config, tensor)?.ok_or_else(|| self.misshapen(layer, stem))?;
            for (stem, view) in into.into_iter().zip(views) {
                self.tensors.insert((layer, stem), view);
            }
        }
        Ok(())
    }

    /// Only for small tensors, such as norms.
    pub fn edit_values(&mut self, applies_to: impl Fn(&str) -> bool, edit: fn(f32) -> f32) {
        for ((_, stem), tensor) in &mut self.tensors {
            if applies_to(stem) {
                *tensor = tensor.clone().edited(Edit::Values(edit));
            }
        }
    }

    /// One of the whole model that the checkpoint lacks.
    pub fn add(&mut self, stem: &'static str, tensor: Tensor) {
        self.tensors.insert((None, stem), tensor);
    }

    /// For a tensor that GGUF gives to the whole model.
    pub fn move_out_of_layer(&mut self, stem: &'static str) {
        for (_, tensor) in self.take(stem) {
            self.tensors.insert((None, stem), tensor);
        }
    }

    pub(super) fn import_tensors(&mut self) -> Result<BTreeMap<String, Tensor>, Error> {
        self.join_quantized()?;
        (self.family.import_tensors)(self)?;
        let experts = self.require("expert_count").unwrap_or(0usize);
        for stem in ["ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"] {
            self.arrange(stem, |_, stack| {
                let shape = [experts, stack.rows() / experts.max(1), stack.cols()];
                Ok(stack.reshaped(&shape))
            })?;
        }
        self.split("ffn_gate_up_exps", ["ffn_gate_exps", "ffn_up_exps"], |_, both| Ok(gate_and_up(&both)))?;
        if self.config.get("tie_word_embeddings")? == Some(true) {
            self.take("output");
        }
        if let Some(divisors) = rope_divisors(&self.config)? {
            self.add("rope_freqs", Tensor::computed(&divisors));
        }
        let tensors = std::mem::take(&mut self.tensors);
        Ok(tensors.into_iter().map(|((layer, stem), tensor)| (tensor_name(layer, stem), tensor)).collect())
    }

    /// With their layers.
    fn take(&mut self, stem: &str) -> Vec<(Option<usize>, Tensor)> {
        let taken = self.tensors.extract_if(.., |&(_, other), _| other == stem);
        taken.map(|((layer, _), tensor)| (layer, tensor)).collect()
    }

    fn misshapen(&self, layer: Option<usize>, stem: &str) -> Error {
        let name = tensor_name(layer, stem);
        let problem = format!("the shape of tensor {} does not fit config.json", name.trim_end_matches(".weight"));
        Error::Corrupt { path: self.path.clone(), problem }
    }
}

struct StoredName {
    layer: Option<usize>,
    /// Without any numbers.
    stem: String,
    /// The number of the expert or shard.
    part: usize,
}

impl StoredName {
    fn parse(name: &str) -> Self {
        let mut name = name
            .trim_start_matches("model.")
            .trim_start_matches("language_model.")
            .trim_start_matches("model.")
            .trim_start_matches("text_model.")
            .trim_start_matches("backbone.")
            .trim_end_matches(".weight");
        let mut layer = None;
        if let Some((number, rest)) = name.strip_prefix("layers.").and_then(|rest| rest.split_once('.')) {
            layer = number.parse().ok();
            name = rest;
        }
        let number = |word: &str| word.trim_start_matches("shard_").parse::<usize>().ok();
        let words: Vec<_> = name.split('.').filter(|word| number(word).is_none()).collect();
        Self { layer, stem: words.join("."), part: name.split('.').find_map(number).unwrap_or(0) }
    }
}

/// `None` if a part is missing, or does not fit the others.
fn join(parts: BTreeMap<usize, Tensor>) -> Option<Tensor> {
    if !parts.keys().copied().eq(0..parts.len()) {
        return None;
    }
    let mut parts: Vec<_> = parts.into_values().collect();
    if parts.len() == 1 { parts.pop() } else { Tensor::join(&parts) }
}

/// Each expert's rows are its gate's, and then its up's.
fn gate_and_up(both: &Tensor) -> Option<[Tensor; 2]> {
    let [experts, rows, cols] = both.shape[..] else { return None };
    if rows % 2 == 1 {
        return None;
    }
    let half = |which| both.alternate(which, rows / 2).reshaped(&[experts, rows / 2, cols]);
    Some([half(0)?, half(1)?])
}
