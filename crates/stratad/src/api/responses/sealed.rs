//! Reasoning in `encrypted_content`, which clients hand back untouched. It is encoded, not secret.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

const PREFIX: &str = "strata.r1:";

pub fn seal(reasoning: &str) -> String {
    format!("{PREFIX}{}", STANDARD.encode(reasoning))
}

pub fn open(sealed: &str) -> Option<String> {
    String::from_utf8(STANDARD.decode(sealed.strip_prefix(PREFIX)?).ok()?).ok()
}
