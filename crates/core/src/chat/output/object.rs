//! Reads the members of a JSON object a character at a time, starting after its `{`.

/// What a character turned out to be.
pub(super) enum Piece {
    Nothing,
    StringStart,
    /// More of a string value, unescaped.
    Text(String),
    StringEnd(String),
    /// Any other value, whole and as written.
    Value(String),
    Broken,
}

#[derive(Default)]
pub(super) struct Object {
    /// The key of the member being read.
    pub key: String,
    state: State,
}

#[derive(Default)]
enum State {
    #[default]
    BeforeKey,
    Key(Unescape),
    BeforeColon,
    BeforeValue,
    String(Unescape),
    Other {
        text: String,
        depth: usize,
        quoted: bool,
        escaped: bool,
    },
    Closed,
}

impl Object {
    pub fn push(&mut self, character: char) -> Piece {
        match (&mut self.state, character) {
            (State::Key(unescape), _) => {
                if unescape.push(character, &mut self.key) {
                    self.state = State::BeforeColon;
                }
            }
            (State::String(unescape), _) => {
                let mut text = String::new();
                if !unescape.push(character, &mut text) {
                    return Piece::Text(text);
                }
                self.state = State::BeforeKey;
                return Piece::StringEnd(text);
            }
            (State::Other { text, depth: 0, .. }, ',' | '}') => {
                let value = Piece::Value(std::mem::take(text));
                self.state = if character == '}' { State::Closed } else { State::BeforeKey };
                return value;
            }
            (State::Other { text, depth, quoted, escaped }, _) => {
                text.push(character);
                match (character, *quoted) {
                    _ if *escaped => *escaped = false,
                    ('\\', true) => *escaped = true,
                    ('"', _) => *quoted = !*quoted,
                    ('{' | '[', false) => *depth += 1,
                    ('}' | ']', false) => *depth = depth.saturating_sub(1),
                    _ => {}
                }
                if *depth == 0 && matches!(character, '}' | ']') {
                    let value = Piece::Value(std::mem::take(text));
                    self.state = State::BeforeKey;
                    return value;
                }
            }
            (_, space) if space.is_whitespace() => {}
            (State::BeforeKey, ',') => {}
            (State::BeforeKey, '}') => self.state = State::Closed,
            (State::BeforeKey, '"') => (self.key, self.state) = (String::new(), State::Key(Unescape::default())),
            (State::BeforeColon, ':') => self.state = State::BeforeValue,
            (State::BeforeValue, '"') => {
                self.state = State::String(Unescape::default());
                return Piece::StringStart;
            }
            (State::BeforeValue, _) => {
                self.state = State::Other { text: String::new(), depth: 0, quoted: false, escaped: false };
                return self.push(character);
            }
            (State::BeforeKey | State::BeforeColon | State::Closed, _) => return Piece::Broken,
        }
        Piece::Nothing
    }

    pub fn is_closed(&self) -> bool {
        matches!(self.state, State::Closed)
    }

    pub fn is_between_members(&self) -> bool {
        matches!(self.state, State::BeforeKey)
    }

    pub fn awaits_value(&self) -> bool {
        matches!(self.state, State::BeforeValue)
    }

    /// Goes on as if the awaited value had been read.
    pub fn skip_value(&mut self) {
        self.state = State::BeforeKey;
    }
}

/// Reads a JSON string after its opening quote. A raw line break or an unknown escape, as in `\d`, stands for itself.
#[derive(Default)]
struct Unescape {
    escape: String,
    /// `\u` escapes that wait for the other half of a surrogate pair.
    units: Vec<u16>,
}

impl Unescape {
    /// Returns whether the string has ended.
    fn push(&mut self, character: char, out: &mut String) -> bool {
        match (self.escape.len(), character) {
            (0, '\\') | (1, 'u') => self.escape.push(character),
            (2.., digit) if digit.is_ascii_hexdigit() => {
                self.escape.push(digit);
                if self.escape.len() == r"\u0000".len() {
                    self.units.extend(u16::from_str_radix(&self.escape[2..], 16));
                    self.escape.clear();
                }
            }
            (2.., _) => {
                self.flush(out);
                out.push_str(&std::mem::take(&mut self.escape));
                return self.push(character, out);
            }
            (1, _) => {
                self.flush(out);
                self.escape.push(character);
                let escape = std::mem::take(&mut self.escape);
                out.push_str(&serde_json::from_str(&format!("\"{escape}\"")).unwrap_or(escape));
            }
            (0, _) => {
                self.flush(out);
                if character == '"' {
                    return true;
                }
                out.push(character);
            }
        }
        false
    }

    fn flush(&mut self, out: &mut String) {
        out.push_str(&String::from_utf16_lossy(&std::mem::take(&mut self.units)));
    }
}
