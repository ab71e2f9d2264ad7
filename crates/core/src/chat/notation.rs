//! Arguments that are written much like JSON: Gemma's `{key:<|"|>text<|"|>}` and Python's `(key='text')`.

use serde_json::{Map, Value};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Notation {
    /// Keys are bare and sorted, and a string stands as it is between two of `quote`.
    Gemma {
        quote: String,
    },
    Python,
}

/// How the members of an object are set out.
pub struct Punctuation {
    pub open: &'static str,
    pub colon: &'static str,
    pub comma: &'static str,
    pub close: &'static str,
    pub quotes_keys: bool,
}

impl Notation {
    /// For a call's arguments (`is_call`), or for an object among them.
    pub fn punctuation(&self, is_call: bool) -> Punctuation {
        match self {
            Self::Gemma { .. } => Punctuation { open: "{", colon: ":", comma: ",", close: "}", quotes_keys: false },
            Self::Python if is_call => {
                Punctuation { open: "(", colon: "=", comma: ", ", close: ")", quotes_keys: false }
            }
            Self::Python => Punctuation { open: "{", colon: ": ", comma: ", ", close: "}", quotes_keys: true },
        }
    }

    pub fn write(&self, members: &Map<String, Value>, is_call: bool) -> String {
        let marks = self.punctuation(is_call);
        let mut members = Vec::from_iter(members);
        if matches!(self, Self::Gemma { .. }) {
            members.sort_by_key(|(key, _)| key.to_lowercase());
        }
        let mut written = Vec::new();
        for (key, value) in members {
            let key = if marks.quotes_keys { Value::from(key.as_str()).to_string() } else { key.clone() };
            written.push(format!("{key}{}{}", marks.colon, self.write_value(value)));
        }
        format!("{}{}{}", marks.open, written.join(marks.comma), marks.close)
    }

    pub fn write_value(&self, value: &Value) -> String {
        match (value, self) {
            (Value::Object(members), _) => self.write(members, false),
            (Value::Array(items), _) => {
                let items = Vec::from_iter(items.iter().map(|item| self.write_value(item)));
                format!("[{}]", items.join(self.punctuation(false).comma))
            }
            (Value::String(text), Self::Gemma { quote }) => format!("{quote}{text}{quote}"),
            (Value::Bool(true), Self::Python) => "True".into(),
            (Value::Bool(false), Self::Python) => "False".into(),
            (Value::Null, Self::Python) => "None".into(),
            _ => value.to_string(),
        }
    }
}

/// Rewrites a notation as JSON, a character at a time.
pub struct Translator {
    notation: Notation,
    /// For each open bracket, whether it holds members and not items.
    is_object: Vec<bool>,
    is_at_key: bool,
    /// A bare key or value so far, or in a string what may be the start of its end or of an escape.
    held: String,
    /// What ends the open string.
    quote: Option<String>,
}

impl Translator {
    /// Starts after the opening bracket of a call's arguments.
    pub fn for_arguments(notation: Notation) -> Self {
        Self { notation, is_object: vec![true], is_at_key: true, held: String::new(), quote: None }
    }

    /// A whole list or dictionary of Python's.
    pub fn python_to_json(text: &str) -> String {
        let mut translator = Self { is_object: Vec::new(), is_at_key: false, ..Self::for_arguments(Notation::Python) };
        let json: String = text.chars().map(|character| translator.push(character)).collect();
        json + &translator.held
    }

    pub fn push(&mut self, character: char) -> String {
        match self.quote.clone() {
            Some(quote) if quote.len() > 1 => self.push_raw(character, &quote),
            Some(quote) => self.push_escaped(character, &quote),
            None => self.push_outside(character),
        }
    }

    fn push_raw(&mut self, character: char, quote: &str) -> String {
        self.held.push(character);
        if self.held == quote {
            return self.end_string();
        }
        let mut text = String::new();
        while !quote.starts_with(&self.held) {
            text.push(self.held.remove(0));
        }
        escaped(&text)
    }

    fn push_escaped(&mut self, character: char, quote: &str) -> String {
        let is_escaped = !std::mem::take(&mut self.held).is_empty();
        match character {
            '\'' if is_escaped => "'".into(),
            'x' if is_escaped => r"\u00".into(),
            _ if is_escaped => format!("\\{character}"),
            '\\' => {
                self.held.push(character);
                String::new()
            }
            _ if quote.starts_with(character) => self.end_string(),
            _ => escaped(&character.to_string()),
        }
    }

    fn end_string(&mut self) -> String {
        self.held.clear();
        self.quote = None;
        "\"".into()
    }

    fn push_outside(&mut self, character: char) -> String {
        let is_python = self.notation == Notation::Python;
        let mark = match character {
            '=' if self.is_at_key && is_python => ':',
            ':' if self.is_at_key => ':',
            '[' | '{' if !self.is_at_key => character,
            ']' if !self.is_at_key => character,
            ',' | '}' => character,
            ')' if is_python => '}',
            _ => return self.push_word(character),
        };
        let word = std::mem::take(&mut self.held);
        let word = match word.trim_end() {
            key if self.is_at_key && !key.is_empty() => Value::from(key).to_string(),
            "True" => "true".into(),
            "False" => "false".into(),
            "None" => "null".into(),
            other => other.into(),
        };
        match mark {
            '[' | '{' => self.is_object.push(mark == '{'),
            ']' | '}' => drop(self.is_object.pop()),
            _ => {}
        }
        self.is_at_key = matches!(mark, '{' | ',') && self.is_object.last() == Some(&true);
        format!("{word}{mark}")
    }

    fn push_word(&mut self, character: char) -> String {
        if !self.held.is_empty() || !character.is_whitespace() {
            self.held.push(character);
        }
        let is_own_quote = matches!(&self.notation, Notation::Gemma { quote } if *quote == self.held);
        if is_own_quote || self.held == "\"" || self.held == "'" {
            self.quote = Some(std::mem::take(&mut self.held));
            return "\"".into();
        }
        String::new()
    }
}

/// As it stands in a JSON string.
pub fn escaped(text: &str) -> String {
    let quoted = Value::from(text).to_string();
    quoted[1..quoted.len() - 1].into()
}
