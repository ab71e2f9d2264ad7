//! Models' names as people type them: an address from the browser, or a part of a name in the cache.

use super::choose::quant_of;
use super::inventory;
use super::name::is_on_disk;
use crate::model;

const HOSTS: [&str; 3] = ["hf.co/", "huggingface.co/", "www.huggingface.co/"];
const MAX_SUGGESTIONS: usize = 5;

/// As `owner/repo[:QUANT]`, if it can only mean one such model. Any other name stays as it is.
pub fn in_full(name: &str) -> String {
    if is_on_disk(name) {
        return name.into();
    }
    from_address(name).or_else(|| from_cache(name)).unwrap_or_else(|| name.into())
}

/// For a name that is not on disk.
pub(super) fn is_path(name: &str) -> bool {
    from_address(name).is_none() && !is_word(name)
}

fn is_word(name: &str) -> bool {
    !name.is_empty() && !name.contains('/') && !name.starts_with(['.', '~']) && !name.ends_with(".gguf")
}

/// That of a repository's page, or of one of its files.
pub fn from_address(name: &str) -> Option<String> {
    let name = name.trim().trim_start_matches("https://").trim_start_matches("http://");
    let rest = HOSTS.iter().find_map(|host| name.strip_prefix(host))?;
    let (path, query) = rest.split_once(['?', '#']).unwrap_or((rest, ""));
    let mut parts = path.splitn(3, '/').filter(|part| !part.is_empty());
    let repository = format!("{}/{}", parts.next()?, parts.next()?);
    let shown = query.split('&').find_map(|pair| pair.strip_prefix("show_file_info="));
    Some(match shown.or(parts.next()).and_then(quant_of) {
        Some(quant) => format!("{repository}:{quant}"),
        None => repository,
    })
}

fn from_cache(name: &str) -> Option<String> {
    if !is_word(name) {
        return None;
    }
    let (word, quant) = name.split_once(':').unwrap_or((name, ""));
    let word = word.to_lowercase();
    let mut found = cached(|other| short(other).contains(&word));
    if found.iter().any(|other| short(other) == word) {
        found.retain(|other| short(other) == word);
    }
    let own = repository(found.first()?).to_owned();
    if found.iter().any(|other| repository(other) != own) {
        return None;
    }
    // Ollama's tag for whichever there is.
    if !quant.is_empty() && quant != "latest" {
        return Some(format!("{own}:{quant}"));
    }
    // The originals are only what the quants were made from.
    if found.len() > 1 {
        found.retain(|other| *other != own);
    }
    found.pop().filter(|_| found.is_empty())
}

/// The end of a message about a name that has led nowhere.
pub fn suggestions(name: &str) -> String {
    let word = short(name);
    let is_near = |other: &str| strsim::osa_distance(&word, other) <= word.len().div_ceil(5).min(3);
    let mut near = cached(|other| {
        let own = short(other);
        let start = String::from_iter(own.chars().take(word.chars().count()));
        repository(other) != name && word.len() > 1 && (own.contains(&word) || is_near(&own) || is_near(&start))
    });
    near.truncate(MAX_SUGGESTIONS);
    if near.is_empty() { String::new() } else { format!("; did you mean {}?", near.join(" or ")) }
}

/// The names of the hub's models that Strata can run, and that `wanted` accepts.
fn cached(wanted: impl Fn(&str) -> bool) -> Vec<String> {
    let mut names = Vec::new();
    for entry in inventory::list().unwrap_or_default() {
        let can_run = || entry.path.as_ref().is_some_and(|path| model::open_runnable(path).is_ok());
        if entry.name.contains('/') && wanted(&entry.name) && can_run() {
            names.push(entry.name);
        }
    }
    names.dedup();
    names
}

fn repository(name: &str) -> &str {
    name.split_once(':').map_or(name, |(repository, _)| repository)
}

/// Without its owner and its quant.
fn short(name: &str) -> String {
    repository(name).rsplit('/').next().unwrap_or_default().to_lowercase()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_name_their_repository_and_quant() {
        for (address, name) in [
            ("hf.co/owner/repo", "owner/repo"),
            ("hf.co/owner/repo:Q4_K_M", "owner/repo:Q4_K_M"),
            (" https://huggingface.co/owner/repo/ ", "owner/repo"),
            ("https://huggingface.co/owner/repo/tree/main#files", "owner/repo"),
            ("https://huggingface.co/owner/repo/blob/main/config.json", "owner/repo"),
            ("https://huggingface.co/owner/repo/resolve/main/m-UD-Q4_K_XL.gguf?download=true", "owner/repo:UD-Q4_K_XL"),
            ("https://huggingface.co/owner/repo/blob/main/IQ3_S/m-IQ3_S-00001-of-00002.gguf", "owner/repo:IQ3_S"),
            ("https://huggingface.co/owner/repo?show_file_info=m.Q8_0.gguf", "owner/repo:Q8_0"),
        ] {
            assert_eq!(from_address(address).as_deref(), Some(name), "{address}");
        }
        for other in ["hf.co/owner", "https://example.com/owner/repo", "owner/repo", "hf.com/owner/repo"] {
            assert_eq!(from_address(other), None, "{other}");
        }
    }
}
