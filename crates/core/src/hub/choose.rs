//! Which of a repository's files make up the model that was asked for.

use std::collections::BTreeMap;

use crate::model::{POOLING_CONFIG, is_mtp_file};
use crate::store::vocab::TOOL_TEMPLATE;

pub const INDEX: &str = "model.safetensors.index.json";
const SETTINGS: [&str; 14] = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    TOOL_TEMPLATE,
    "preprocessor_config.json",
    "processor_config.json",
    "modules.json",
    "sentence_bert_config.json",
    POOLING_CONFIG,
    INDEX,
];

#[derive(Debug, PartialEq)]
pub enum Choice {
    /// Every shard in order, whether it was listed or not.
    Gguf(Vec<String>),
    /// Weights come last, so that a folder with all its weights has everything else too.
    Folder(Vec<String>),
}

/// The error is a predicate of the repository.
pub fn choose(files: &[String], quant: Option<&str>) -> Result<Choice, String> {
    let models: BTreeMap<_, _> = files.iter().filter_map(|file| gguf_set(file)).collect();
    let weights: Vec<_> = files
        .iter()
        .filter(|file| file.starts_with("model") && file.ends_with(".safetensors") && !file.contains('/'))
        .collect();
    let mut matches: Vec<_> = match quant {
        Some(quant) => models.keys().filter(|stem| ends_in(stem, quant.trim_end_matches(".gguf"))).collect(),
        None if weights.is_empty() => models.keys().collect(),
        None => Vec::new(),
    };
    // `Q4_K_M` also ends `UD-Q4_K_M`, which is meant only where there is no plain one.
    if let Some(quant) = quant
        && matches.iter().any(|stem| label(stem).eq_ignore_ascii_case(quant))
    {
        matches.retain(|stem| label(stem).eq_ignore_ascii_case(quant));
    }
    let labels = || models.keys().map(|stem| label(stem)).collect::<Vec<_>>().join(", ");
    match (&matches[..], quant) {
        ([stem], _) => Ok(Choice::Gguf(match models[*stem] {
            Some(count) => (1..=count).map(|shard| format!("{stem}-{shard:05}-of-{count:05}.gguf")).collect(),
            None => vec![format!("{stem}.gguf")],
        })),
        ([], _) if !weights.is_empty() => {
            let settings = files.iter().filter(|file| SETTINGS.contains(&file.as_str()));
            Ok(Choice::Folder(settings.chain(weights).cloned().collect()))
        }
        ([], Some(quant)) if !models.is_empty() => Err(format!("has no {quant} file; it has {}", labels())),
        ([], _) => Err("has neither GGUF nor safetensors weights".into()),
        (_, None) => Err(format!("has several GGUF files; add :QUANT to its name, with one of {}", labels())),
        (_, Some(quant)) => {
            let names: Vec<_> = matches.iter().map(|stem| file_name(stem)).collect();
            Err(format!("has several {quant} files; put one of these after the colon: {}", names.join(", ")))
        }
    }
}

/// Whether a file was picked as the `UD-` variant of a quant, which is right only if there is no plain one. That is
/// certain for the `_XL` quants, which the publisher of those variants has in no other form.
pub fn is_stand_in(file: &str, quant: &str) -> bool {
    let variant = gguf_set(file).and_then(|(stem, _)| label(stem).strip_prefix("UD-"));
    variant.is_some_and(|variant| variant.eq_ignore_ascii_case(quant) && !variant.ends_with("_XL"))
}

/// For each GGUF model, the shortest `:QUANT` that picks it.
pub fn quants(files: &[String]) -> Vec<String> {
    let picks = |quant: &&str| choose(files, Some(quant)).is_ok();
    let stems = files.iter().filter_map(|file| Some(gguf_set(file)?.0));
    stems.filter_map(|stem| [label(stem), file_name(stem)].into_iter().find(picks)).map(String::from).collect()
}

/// The one that names this file.
pub fn quant_of(file: &str) -> Option<&str> {
    Some(label(gguf_set(file)?.0))
}

/// A model file's path without shard number and extension, and its count of shards if it is split.
fn gguf_set(file: &str) -> Option<(&str, Option<u16>)> {
    let stem = file.strip_suffix(".gguf")?;
    let name = file_name(stem).to_lowercase();
    let is_drafter = name.split(['-', '_', '.']).any(|word| ["dflash", "eagle3", "dspark"].contains(&word));
    if is_drafter
        || name.contains("mmproj")
        || name.starts_with("imatrix")
        || name.ends_with("imatrix")
        || is_mtp_file(file)
    {
        return None;
    }
    let split = || {
        let (rest, count) = stem.rsplit_once("-of-")?;
        let (stem, shard) = rest.rsplit_once('-')?;
        let count = count.parse().ok().filter(|&shards| shards > 0 && count.len() == 5 && shard.len() == 5)?;
        Some((stem, Some(count)))
    };
    split().or(Some((stem, None)))
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

fn ends_in(stem: &str, quant: &str) -> bool {
    let stem = stem.to_lowercase();
    stem.strip_suffix(&quant.to_lowercase()).is_some_and(|rest| rest.is_empty() || rest.ends_with(['-', '.', '_', '/']))
}

/// The quant as its publisher calls it.
fn label(stem: &str) -> &str {
    let start = stem.rfind(['-', '.', '/']).map_or(0, |separator| separator + 1);
    &stem[stem[..start].strip_suffix("UD-").map_or(start, str::len)..]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(files: &str, quant: Option<&str>) -> Result<Choice, String> {
        choose(&files.split_whitespace().map(String::from).collect::<Vec<_>>(), quant)
    }

    #[test]
    fn a_quant_picks_its_file_or_its_whole_set() {
        let files = "README.md m-UD-Q4_K_M.gguf m-Q4_K_M.gguf m-UD-Q2_K_XL.gguf m.f16.gguf m-BF16.gguf mmproj-F16.gguf
                     MTP/mtp-m-Q4_K_M.gguf dflash-m-Q4_K_M.gguf eagle3-m-BF16.gguf m-DSpark-Q8_0.gguf
                     IQ3_S/m-IQ3_S-00002-of-00002.gguf";
        for (quant, expected) in [
            ("q4_k_m", "m-Q4_K_M.gguf"),
            ("UD-Q4_K_M", "m-UD-Q4_K_M.gguf"),
            ("Q2_K_XL", "m-UD-Q2_K_XL.gguf"),
            ("F16", "m.f16.gguf"),
            ("m-BF16.gguf", "m-BF16.gguf"),
            ("IQ3_S", "IQ3_S/m-IQ3_S-00001-of-00002.gguf IQ3_S/m-IQ3_S-00002-of-00002.gguf"),
        ] {
            assert_eq!(chosen(files, Some(quant)), Ok(Choice::Gguf(expected.split(' ').map(String::from).collect())));
        }
        let all = "IQ3_S, BF16, Q4_K_M, UD-Q2_K_XL, UD-Q4_K_M, f16";
        assert_eq!(chosen(files, Some("Q3_S")), Err(format!("has no Q3_S file; it has {all}")));
        assert!(chosen(files, None).unwrap_err().ends_with(all));
    }

    #[test]
    fn safetensors_come_with_their_settings_and_nothing_else() {
        let files = "model.safetensors consolidated.safetensors onnx/model.safetensors tokenizer.json m-Q4_0.gguf";
        let folder = Ok(Choice::Folder(vec!["tokenizer.json".into(), "model.safetensors".into()]));
        assert_eq!(chosen(files, None), folder);
        assert_eq!(chosen(files, Some("Q8_0")), folder);
        assert_eq!(chosen(files, Some("Q4_0")), Ok(Choice::Gguf(vec!["m-Q4_0.gguf".into()])));
    }
}
