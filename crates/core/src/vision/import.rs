//! A checkpoint's vision encoder, seen as the mmproj file that it would convert to.

use std::path::Path;

use serde_json::Value as Json;

use crate::store::{Checkpoint, Error, Header, Metadata, Tensor, read_json};

/// Idefics3's, then Qwen's.
const NAMES: &[(&str, &str)] = &[
    ("embeddings.patch_embedding", "patch_embd"),
    ("embeddings.position_embedding", "position_embd"),
    ("layer_norm1", "ln1"),
    ("layer_norm2", "ln2"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.out_proj", "attn_out"),
    ("mlp.fc1", "ffn_up"),
    ("mlp.fc2", "ffn_down"),
    ("post_layernorm", "post_ln"),
    ("modality_projection.proj", "mm.model.fc"),
    ("patch_embed.proj", "patch_embd"),
    ("pos_embed", "position_embd"),
    ("norm1", "ln1"),
    ("norm2", "ln2"),
    ("attn.qkv", "attn_qkv"),
    ("attn.proj", "attn_out"),
    ("mlp.linear_fc1", "ffn_up"),
    ("mlp.linear_fc2", "ffn_down"),
    ("merger.norm", "post_ln"),
    ("merger.linear_fc1", "mm.0"),
    ("merger.linear_fc2", "mm.2"),
];

/// A tensor's name inside the encoder, if it belongs to that.
pub fn encoder_part(name: &str) -> Option<&str> {
    let name = name.trim_start_matches("model.");
    ["visual.", "vision_model.", "connector."].into_iter().find_map(|prefix| name.strip_prefix(prefix))
}

pub fn has_encoder(folder: &Path) -> bool {
    Checkpoint::read(folder).is_ok_and(|stored| stored.tensors.keys().any(|name| encoder_part(name).is_some()))
}

pub fn read_encoder(folder: &Path) -> Result<Header, Error> {
    let config: Json = read_json(&folder.join("config.json"))?;
    let mut header = Header::default();
    if !config["vision_config"].is_object() {
        return Ok(header);
    }
    header.metadata = metadata(&config, &processor(folder)?)?;
    for (name, tensor) in Checkpoint::read(folder)?.tensors {
        let Some((stem, ending)) = encoder_part(&name).and_then(|name| name.rsplit_once('.')) else { continue };
        let in_block =
            ["blocks.", "encoder.layers."].into_iter().find_map(|list| stem.strip_prefix(list)?.split_once('.'));
        let (block, stem) = in_block.map_or((String::new(), stem), |(number, stem)| (format!("blk.{number}."), stem));
        let (_, stem) = NAMES.iter().find(|(from, _)| *from == stem).ok_or_else(|| Error::unknown_tensor(&name))?;
        if let [_, _, 2, _, _] = tensor.shape[..] {
            header.tensors.insert("patch_embd.weight".into(), frame(&tensor, 0));
            header.tensors.insert("patch_embd.1.weight".into(), frame(&tensor, 1));
        } else {
            header.tensors.insert(format!("{block}{stem}.{ending}"), tensor);
        }
    }
    Ok(header)
}

/// One frame of `[output][colour][2][y][x]`.
fn frame(tensor: &Tensor, number: usize) -> Tensor {
    let mut frame = tensor.alternate(number, tensor.shape[3]);
    frame.shape = [0, 1, 3, 4].map(|axis| tensor.shape[axis]).into();
    frame
}

/// Newer checkpoints keep these settings inside their processor's.
fn processor(folder: &Path) -> Result<Json, Error> {
    match read_json::<Json>(&folder.join("processor_config.json")) {
        Ok(mut whole) if whole["image_processor"].is_object() => Ok(whole["image_processor"].take()),
        _ => read_json(&folder.join("preprocessor_config.json")),
    }
}

fn metadata(config: &Json, processor: &Json) -> Result<Metadata, Error> {
    let vision = &config["vision_config"];
    let size = &processor["size"];
    let mut metadata = Metadata::default();
    if let Some(other) = vision["hidden_act"].as_str().filter(|&name| name != "gelu_pytorch_tanh") {
        let key = "vision_config.hidden_act".into();
        let expected = "gelu_pytorch_tanh for Strata to run it".into();
        return Err(Error::Setting { key, found: other.into(), expected });
    }
    let patch = vision["patch_size"].as_u64();
    let mut sizes = vec![
        ("patch_size", patch),
        ("projection_dim", config["text_config"]["hidden_size"].as_u64()),
        ("embedding_length", vision["hidden_size"].as_u64()),
    ];
    // What a checkpoint leaves out is transformers' default.
    let kind = match config["model_type"].as_str().unwrap_or_default() {
        "idefics3" | "smolvlm" => {
            sizes.extend([
                ("embedding_length", vision["hidden_size"].as_u64().or(Some(1152))),
                ("block_count", vision["num_hidden_layers"].as_u64().or(Some(12))),
                ("attention.head_count", vision["num_attention_heads"].as_u64().or(Some(16))),
                ("image_size", vision["image_size"].as_u64()),
                ("projector.scale_factor", config["scale_factor"].as_u64().or(Some(2))),
                ("preproc_image_size", size["longest_edge"].as_u64()),
                ("preproc_max_tiles", (processor["do_image_splitting"] == false).then_some(1)),
            ]);
            "idefics3"
        }
        "qwen3_5" | "qwen3_5_moe" | "qwen4_exp" => {
            let side = vision["num_position_embeddings"].as_u64().map(u64::isqrt);
            sizes.extend([
                ("block_count", vision["depth"].as_u64()),
                ("attention.head_count", vision["num_heads"].as_u64()),
                ("image_size", side.zip(patch).map(|(side, patch)| side.saturating_mul(patch))),
                ("spatial_merge_size", vision["spatial_merge_size"].as_u64()),
                ("image_min_pixels", processor["min_pixels"].as_u64().or(size["shortest_edge"].as_u64())),
                ("image_max_pixels", processor["max_pixels"].as_u64().or(size["longest_edge"].as_u64())),
            ]);
            "qwen3vl_merger"
        }
        other => other,
    };
    metadata.set("clip.projector_type", kind);
    for (key, size) in sizes {
        if let Some(size) = size {
            metadata.set(format!("clip.vision.{key}"), size);
        }
    }
    metadata.set("clip.vision.attention.layer_norm_epsilon", vision["layer_norm_eps"].as_f64().unwrap_or(1e-6) as f32);
    for key in ["image_mean", "image_std"] {
        let colours: Vec<f32> = serde_json::from_value(processor[key].clone()).unwrap_or_default();
        metadata.set(format!("clip.vision.{key}"), colours);
    }
    Ok(metadata)
}
