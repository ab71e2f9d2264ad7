//! Checks strings against `pattern` and `format`, with the meaning that the grammar gives them.

use std::collections::HashMap;
use std::sync::LazyLock;

use fancy_regex::{Regex, RegexBuilder};
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::ApproximateTokEnv;
use llguidance::{Matcher, ParserFactory, regex_to_lark};
use serde_json::{Value, json};

use super::{Fault, MAX_PATTERN_BYTES};

/// A few hundred Unicode letters in a row take this much.
const COMPILED_BYTES: usize = 32 << 20;
const KEPT_PATTERNS: usize = 4;
/// Those that llguidance knows. Any other format is an annotation, as the drafts have it.
const FORMATS: [&str; 10] =
    ["date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid"];

/// Its tokens are single bytes.
static PARSERS: LazyLock<ParserFactory> = LazyLock::new(|| {
    let parsers = ParserFactory::new(&ApproximateTokEnv::single_byte_env(), Default::default(), &[]);
    let mut parsers = parsers.expect("there are no slices to refuse");
    parsers.quiet();
    parsers
});

#[derive(Default)]
pub struct Strings {
    patterns: HashMap<String, Regex>,
    formats: HashMap<&'static str, Matcher>,
}

impl Strings {
    pub fn matches(&mut self, pattern: &str, text: &str) -> Result<bool, Fault> {
        let unusable = |error: fancy_regex::Error| Fault::BadPattern(error.to_string());
        if pattern.len() > MAX_PATTERN_BYTES {
            return Err(Fault::LongPattern);
        }
        if !self.patterns.contains_key(pattern) {
            if self.patterns.len() == KEPT_PATTERNS {
                self.patterns.clear();
            }
            let compiled = RegexBuilder::new(&regex_to_lark(pattern, "dw")).delegate_size_limit(COMPILED_BYTES).build();
            self.patterns.insert(pattern.into(), compiled.map_err(unusable)?);
        }
        self.patterns[pattern].is_match(text).map_err(unusable)
    }

    pub fn has_format(&mut self, format: &str, text: &str) -> bool {
        let Some(&format) = FORMATS.iter().find(|&&known| known == format) else { return true };
        let fresh = self.formats.entry(format).or_insert_with(|| {
            let schema = json!({ "type": "string", "format": format });
            Matcher::new(PARSERS.create_parser(TopLevelGrammar::from_json_schema(schema)))
        });
        let tokens = Vec::from_iter(Value::from(text).to_string().bytes().map(u32::from));
        let fits = fresh.clone().consume_tokens(&tokens).is_ok();
        // To the grammar, every year is a leap year.
        fits && (!format.starts_with("date") || text[.."YYYY-MM-DD".len()].parse::<jiff::civil::Date>().is_ok())
    }
}
