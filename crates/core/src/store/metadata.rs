//! A model's settings, under their GGUF keys.

use std::collections::BTreeMap;

use super::Error;

#[derive(Debug, Clone, PartialEq)]
pub enum Value {
    Bool(bool),
    U8(u8),
    U32(u32),
    I32(i32),
    U64(u64),
    I64(i64),
    F32(f32),
    Text(String),
    List(Vec<Value>),
}

/// A type that a setting can be read as.
pub trait Setting<'a>: Sized {
    const EXPECTED: &'static str;
    fn read(value: &'a Value) -> Option<Self>;
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Metadata(pub(super) BTreeMap<String, Value>);

impl Metadata {
    pub fn set(&mut self, key: impl Into<String>, value: impl Into<Value>) {
        self.0.insert(key.into(), value.into());
    }

    pub fn get<'a, T: Setting<'a>>(&'a self, key: &str) -> Result<Option<T>, Error> {
        let invalid = |value| mismatch::<T>(key, format!("{value:?}").chars().take(60).collect());
        self.0.get(key).map(|value| T::read(value).ok_or_else(|| invalid(value))).transpose()
    }

    pub fn require<'a, T: Setting<'a>>(&'a self, key: &str) -> Result<T, Error> {
        self.get(key)?.ok_or_else(|| mismatch::<T>(key, "missing".into()))
    }

    pub fn starting_with<'a>(&'a self, start: &'a str) -> impl Iterator<Item = (&'a str, &'a Value)> {
        let all = self.0.iter().map(|(key, value)| (key.as_str(), value));
        all.filter(move |(key, _)| key.starts_with(start))
    }
}

fn mismatch<'a, T: Setting<'a>>(key: &str, found: String) -> Error {
    Error::Setting { key: key.into(), found, expected: T::EXPECTED.into() }
}

impl std::fmt::Display for Value {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Bool(flag) => write!(out, "{flag}"),
            Self::F32(number) => write!(out, "{number}"),
            Self::Text(text) => write!(out, "{text:?}"),
            Self::List(items) => write!(out, "a list of {}", items.len()),
            Self::U8(_) | Self::U32(_) | Self::I32(_) | Self::U64(_) | Self::I64(_) => {
                write!(out, "{}", self.integer().unwrap_or(0))
            }
        }
    }
}

impl Value {
    pub fn number(&self) -> Option<f32> {
        f32::read(self)
    }

    fn integer(&self) -> Option<i128> {
        match *self {
            Self::U8(n) => Some(n.into()),
            Self::U32(n) => Some(n.into()),
            Self::I32(n) => Some(n.into()),
            Self::U64(n) => Some(n.into()),
            Self::I64(n) => Some(n.into()),
            _ => None,
        }
    }
}

macro_rules! settings {
    ($($type:ty, $expected:literal, |$value:ident| $read:expr;)*) => {$(
        impl<'a> Setting<'a> for $type {
            const EXPECTED: &'static str = $expected;
            fn read($value: &'a Value) -> Option<Self> {
                $read
            }
        }
    )*};
}

settings! {
    u32, "a whole number", |value| value.integer()?.try_into().ok();
    u64, "a whole number", |value| value.integer()?.try_into().ok();
    usize, "a whole number", |value| value.integer()?.try_into().ok();
    i64, "an integer", |value| value.integer()?.try_into().ok();
    f32, "a number", |value| if let Value::F32(x) = value { Some(*x) } else { Some(value.integer()? as f32) };
    bool, "true or false", |value| if let Value::Bool(flag) = value { Some(*flag) } else { None };
    &'a str, "text", |value| if let Value::Text(text) = value { Some(text) } else { None };
}

impl<'a, T: Setting<'a>> Setting<'a> for Vec<T> {
    const EXPECTED: &'static str = "a list";
    fn read(value: &'a Value) -> Option<Self> {
        if let Value::List(items) = value { items.iter().map(T::read).collect() } else { None }
    }
}

macro_rules! values {
    ($($type:ty => $variant:ident),*) => {$(
        impl From<$type> for Value {
            fn from(value: $type) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}

values!(bool => Bool, u8 => U8, u32 => U32, i32 => I32, u64 => U64, i64 => I64, f32 => F32, String => Text, &str => Text);

impl<T: Into<Value>> From<Vec<T>> for Value {
    fn from(items: Vec<T>) -> Self {
        Self::List(items.into_iter().map(Into::into).collect())
    }
}
