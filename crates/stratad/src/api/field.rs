//! Reads a request's JSON, with errors that name the field. A null is the same as no field.

use std::cell::Cell;
use std::fmt::Display;
use std::ops::RangeInclusive;

use serde_json::{Map, Value};

use crate::error::ApiError;
use crate::http::{Lease, Received};

const MAX_DEPTH: usize = 127;
const MAX_VALUES: usize = 1 << 20;
/// What a parsed value takes, however short its text.
const VALUE_BYTES: usize = 100;

#[derive(Clone)]
pub struct Field<'a> {
    pub value: &'a Value,
    path: String,
    tally: &'a Tally<'a>,
}

/// Counts the values of a request, with those of any JSON in its strings.
struct Tally<'a> {
    values: Cell<usize>,
    lease: &'a Lease,
}

impl Tally<'_> {
    fn add(&self, json: &[u8]) -> Result<(), ApiError> {
        let more = count_values(json);
        self.values.update(|values| values + more);
        if self.values.get() > MAX_VALUES {
            return Err(ApiError::invalid(format!("the request's JSON holds more than {MAX_VALUES} values")));
        }
        self.lease.grow(more * VALUE_BYTES)
    }
}

/// Parses a request's body and hands its object to `read`.
pub fn read_body<T>(body: &Received, read: impl FnOnce(&Field) -> Result<T, ApiError>) -> Result<T, ApiError> {
    let tally = Tally { values: Cell::new(0), lease: &body.lease };
    let body = body.bytes.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(&body.bytes);
    tally.add(body)?;
    let parsed = serde_json::from_slice(body).or_else(|_| serde_json::from_slice(&mend_surrogates(body)));
    match parsed {
        Ok(value @ Value::Object(_)) => read(&Field { value: &value, path: String::new(), tally: &tally }),
        Ok(_) => Err(ApiError::invalid("the request's body must be a JSON object")),
        Err(error) if error.to_string().starts_with("recursion limit") => {
            Err(ApiError::invalid(format!("the request's JSON is nested more than {MAX_DEPTH} levels deep")))
        }
        Err(error) => Err(ApiError::invalid(format!("the request's body is not valid JSON: {error}"))),
    }
}

/// Each value but the outermost follows a comma or an opening bracket.
fn count_values(body: &[u8]) -> usize {
    let mut count = 0;
    let mut is_quoted = false;
    let mut bytes = body.iter();
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => _ = bytes.next(),
            b'"' => is_quoted = !is_quoted,
            b',' | b'[' | b'{' if !is_quoted => count += 1,
            _ => {}
        }
    }
    count
}

/// Replaces half a surrogate pair, which JavaScript leaves behind when it shortens a string, with U+FFFD.
fn mend_surrogates(body: &[u8]) -> Vec<u8> {
    let unit = |at: usize| {
        let digits = body.get(at..at + 6)?.strip_prefix(br"\u")?;
        u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
    };
    let mut mended = body.to_vec();
    let mut at = 0;
    while at < body.len() {
        at += match unit(at) {
            Some(0xD800..=0xDBFF) if matches!(unit(at + 6), Some(0xDC00..=0xDFFF)) => 12,
            Some(0xD800..=0xDFFF) => {
                mended[at..at + 6].copy_from_slice(br"\uFFFD");
                6
            }
            _ if body[at] == b'\\' => 2,
            _ => 1,
        };
    }
    mended
}

impl<'a> Field<'a> {
    pub fn get(&self, key: &str) -> Self {
        let path = if self.path.is_empty() { key.into() } else { format!("{}.{key}", self.path) };
        Self { value: &self.value[key], path, tally: self.tally }
    }

    /// The first of these synonyms that is given.
    pub fn any(&self, keys: &[&str]) -> Self {
        self.get(keys.iter().find(|&&key| !self.value[key].is_null()).unwrap_or(&keys[0]))
    }

    pub fn path(&self) -> &str {
        &self.path
    }

    /// A value from elsewhere, which errors give this one's place.
    pub fn standing_for<'b>(&'b self, value: &'b Value) -> Field<'b> {
        Field { value, path: self.path.clone(), tally: self.tally }
    }

    /// Call this before the request is given more memory than its body took.
    pub fn weigh(&self, bytes: usize) -> Result<(), ApiError> {
        self.tally.lease.grow(bytes)
    }

    /// Parses JSON that the request refers to, as if it had brought it.
    pub fn parse_stored(&self, json: &str) -> Result<Value, ApiError> {
        self.weigh(json.len())?;
        self.tally.add(json.as_bytes())?;
        serde_json::from_str(json).map_err(|_| ApiError::Internal)
    }

    /// Call this before JSON in a string is parsed.
    pub fn count_values_in(&self, json: &str) -> Result<(), ApiError> {
        self.tally.add(json.as_bytes())
    }

    pub fn is_given(&self) -> bool {
        !self.value.is_null()
    }

    /// The `type` of an object that has one.
    pub fn kind(&self) -> Option<&'a str> {
        self.value["type"].as_str()
    }

    /// The problem is logged, so it must quote nothing of the client's.
    pub fn error(&self, problem: impl Display) -> ApiError {
        ApiError::invalid_field(&self.path, problem)
    }

    pub fn must_be(&self, expected: impl Display) -> ApiError {
        let found = match self.value {
            Value::Null => "missing".into(),
            Value::Array(_) => "a list".into(),
            Value::Object(_) => "an object".into(),
            Value::String(text) if text.len() > 40 => "a long string".into(),
            short => short.to_string(),
        };
        let message = format!("`{}` is {found}, but must be {expected}", self.path);
        self.error(format_args!("must be {expected}")).quoting(message)
    }

    fn read<T>(
        &self,
        expected: impl Display,
        read: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>, ApiError> {
        if !self.is_given() {
            return Ok(None);
        }
        match read(self.value) {
            Some(value) => Ok(Some(value)),
            None => Err(self.must_be(expected)),
        }
    }

    pub fn text(&self) -> Result<Option<&'a str>, ApiError> {
        self.read("a string", Value::as_str)
    }

    /// A string that is empty when it is not given.
    pub fn string(&self) -> Result<String, ApiError> {
        Ok(self.text()?.unwrap_or_default().into())
    }

    pub fn flag(&self) -> Result<Option<bool>, ApiError> {
        self.read("true or false", Value::as_bool)
    }

    pub fn is_on(&self) -> Result<bool, ApiError> {
        Ok(self.flag()? == Some(true))
    }

    pub fn integer(&self) -> Result<Option<i64>, ApiError> {
        let whole = |value: &Value| value.as_f64().filter(|number| number.fract() == 0.0).map(|number| number as i64);
        self.read("a whole number", |value| value.as_i64().or_else(|| whole(value)))
    }

    /// A count for which 0 and -1 mean no limit, which is `Some(None)`.
    pub fn limit(&self) -> Result<Option<Option<usize>>, ApiError> {
        match self.integer()? {
            Some(..-1) => Err(self.must_be("positive, or -1 for no limit")),
            count => Ok(count.map(|count| usize::try_from(count).ok().filter(|&count| count > 0))),
        }
    }

    pub fn count(&self, max: usize) -> Result<Option<usize>, ApiError> {
        let Some(count) = self.integer()? else { return Ok(None) };
        match usize::try_from(count) {
            Ok(count) if count <= max => Ok(Some(count)),
            _ => Err(self.must_be(format_args!("from 0 to {max}"))),
        }
    }

    pub fn number(&self, range: RangeInclusive<f32>) -> Result<Option<f32>, ApiError> {
        let expected = format!("a number from {} to {}", range.start(), range.end());
        self.read(expected, |value| value.as_f64().map(|number| number as f32).filter(|number| range.contains(number)))
    }

    pub fn object(&self) -> Result<Option<&'a Map<String, Value>>, ApiError> {
        self.read("an object", Value::as_object)
    }

    /// The items of a list that is empty when it is not given.
    pub fn items(&self) -> Result<impl Iterator<Item = Self> + use<'a>, ApiError> {
        let items = self.read("a list", Value::as_array)?;
        let Self { path, tally, .. } = self.clone();
        Ok(items.into_iter().flatten().enumerate().map(move |(at, value)| Self {
            value,
            path: format!("{path}[{at}]"),
            tally,
        }))
    }

    /// Refuses an option that would change the answer, unless it is absent, empty or has the `neutral` value.
    pub fn refuse(&self, neutral: impl Into<Value>, advice: &str) -> Result<(), ApiError> {
        let neutral = neutral.into();
        let is_neutral = match self.value {
            Value::Null | Value::Bool(false) => true,
            Value::String(text) if text.is_empty() => true,
            Value::Array(items) if items.is_empty() => true,
            Value::Object(members) if members.is_empty() => true,
            Value::Number(number) => number.as_f64() == neutral.as_f64(),
            value => *value == neutral,
        };
        if is_neutral { Ok(()) } else { Err(self.error(format_args!("is not supported; {advice}"))) }
    }
}
