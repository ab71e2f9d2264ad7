//! Between a conversation and tokens: the chat template and tokenizer on the way in, the parser on the way out.

mod conversation;
mod cutter;
mod framing;
mod grammar;
mod guard;
mod images;
mod infill;
mod interest;
mod jinja;
mod notation;
mod output;
mod pattern;
mod pipeline;
mod probe;
mod promise;
mod recent_tools;
mod schema;
mod shaper;
mod syntax;
mod template;
mod texts;
mod tokenizer;
mod truncation;
mod unreadable;

use serde_json::Map;

pub use conversation::{
    Call, Content, Conversation, Effort, Message, Picture, Thinking, Tool, ToolChoice, ToolInput, Turn,
};
pub use grammar::regex_grammar;
pub use infill::Gap;
pub use interest::Interest;
pub use output::{Event, Halt, OutputParser};
pub use promise::{Promises, Violation};
pub use tokenizer::Tokenizer;
pub use unreadable::note;

use self::grammar::{AnswerRules, Grammars};
use self::images::{MAX_IMAGES, Vision};
use self::infill::Infill;
use self::output::{Calls, Opening, Rules};
use self::recent_tools::RecentTools;
use self::syntax::known;
use self::template::Template;
use self::texts::Brackets;
use crate::protocol::engine::{Grammar, Image, Sampling, Token, VisionConfig};
use crate::store::vocab::{self, Kind, Vocab};
use crate::store::{self, Header, Metadata};
use crate::vision::{self, ImageError};

/// Tokenizing takes about a second for this much, so a longer text is first weighed by its bytes.
const ALWAYS_COUNTED_BYTES: usize = 4 << 20;
const ALWAYS_COUNTED_MESSAGES: usize = 4096;
const USUAL_TOKENS_PER_MESSAGE: usize = 5;
const USUAL_BYTES_PER_TOKEN: usize = 4;
const MAX_BYTES_PER_TOKEN: usize = 32;
/// Withdrawn tools stay in the prompt only if that leaves this much room for the answer.
const SUMMARY_TOKENS: usize = 4096;

/// Everything about a model that requests need and that takes no weights.
pub struct ChatModel {
    pub tokenizer: Tokenizer,
    pub stop_tokens: Vec<Token>,
    /// The model's own defaults.
    pub sampling: Sampling,
    /// A model without a usable template still completes raw prompts.
    template: Result<Template, Error>,
    vision: Result<Vision, ImageError>,
    infill: Option<Infill>,
    brackets: Brackets,
    grammars: Grammars,
    recent_tools: RecentTools,
    stop_spellings: Vec<String>,
    /// The control tokens in the markup of reasoning and text, and in that of calls.
    framing_markers: Vec<Token>,
    call_markers: Vec<Token>,
}

/// Why a conversation cannot become a prompt.
#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    #[error("this model has no chat template; use /v1/completions, or start stratad with --chat-template FILE")]
    NoTemplate,
    #[error("the model's chat template is not valid ({0}); start stratad with --chat-template FILE")]
    BrokenTemplate(String),
    #[error("the chat template leaves out what the user says; start stratad with another --chat-template FILE")]
    LossyTemplate,
    #[error("the schema of {owner} {fault}")]
    Schema { owner: String, fault: schema::Fault },
    #[error("the chat template refused this conversation: {0}")]
    Refused(String),
    #[error("an answer that the last message has begun cannot also be held to a schema or a forced tool call")]
    ConstrainedPrefill,
    #[error("the prompt has {tokens} tokens, and the context holds {limit}")]
    TooLong { tokens: usize, limit: usize },
    #[error("`{name}` {problem}")]
    Image { name: String, problem: ImageError },
    #[error("this model has no tokens for filling in the middle; leave out the `suffix`, or load a model for code")]
    NoInfill,
}

/// A conversation, ready for the engine.
pub struct Prompt {
    pub tokens: Vec<Token>,
    pub images: Vec<Image>,
    pub grammar: Option<Grammar>,
    pub promises: Promises,
    /// A token that the model must not choose.
    pub banned: Option<Token>,
    pub parser: OutputParser,
    /// Beside the model's usual ones.
    pub stop_tokens: Vec<Token>,
    /// `None` if the model does not reason here.
    pub after_reasoning: Option<AfterReasoning>,
}

struct Encoded {
    tokens: Vec<Token>,
    images: Vec<Image>,
    opening: Opening,
}

/// How the model writes calls.
pub struct ToolSyntax {
    pub name: &'static str,
    pub example: String,
    /// If not, its template has none that Strata can read, and the prompt asks for this one.
    pub is_own: bool,
}

/// How to go on when the model has used up its tokens for reasoning.
pub struct AfterReasoning {
    /// These end the reasoning in the model's place.
    pub closing: Vec<Token>,
    /// The grammar for what follows them.
    pub grammar: Option<Grammar>,
}

impl ChatModel {
    /// `template_override` is the text of a chat template to use in place of the model's own.
    pub fn load(header: &Header, template_override: Option<&str>) -> Result<Self, store::Error> {
        Self::from_keys(&*vocab::keys(header)?, template_override)
    }

    fn from_keys(keys: &Metadata, template_override: Option<&str>) -> Result<Self, store::Error> {
        let vocab = Vocab::read(keys)?;
        let tokenizer = Tokenizer::new(keys, &vocab)?;
        let mut special_tokens = Map::new();
        for (name, role) in [("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding")] {
            let token: Option<i64> = keys.get(&format!("tokenizer.ggml.{role}_token_id"))?;
            let spelling = token.and_then(|token| vocab.spellings.get(usize::try_from(token).ok()?));
            special_tokens.extend(spelling.map(|&spelling| (format!("{name}_token"), spelling.into())));
        }
        let own = own_template(keys)?;
        let source = template_override.or(own.as_deref());
        let spelling = |&token: &Token| Some(vocab.spellings.get(token as usize)?.to_string());
        let stop_spellings: Vec<_> = vocab.stop_tokens.iter().filter_map(spelling).collect();
        let template = source.map(|source| Template::new(source, special_tokens, &stop_spellings, &tokenizer.guard));
        let template = match template {
            Some(Err(error)) if template_override.is_some() => {
                return Err(store::Error::Unsupported(format!(
                    "the file of --chat-template is not valid Jinja: {error}"
                )));
            }
            Some(Ok(template)) if template_override.is_some() && template.shown_turns == 0 => {
                let problem = "the template of --chat-template never prints a user's message, so no model would see it";
                return Err(store::Error::Unsupported(problem.into()));
            }
            Some(template) => template.map_err(|error| Error::BrokenTemplate(error.to_string())),
            None => Err(Error::NoTemplate),
        };
        let mut framing_markers = Vec::new();
        let mut call_markers = Vec::new();
        if let Ok(template) = &template {
            for (token, spelling) in vocab.added().filter(|&(token, _)| vocab.kinds[token as usize] == Kind::Control) {
                if template.framing.spells(spelling) {
                    framing_markers.push(token);
                } else if template.syntax.spells(spelling) {
                    call_markers.push(token);
                }
            }
        }
        Ok(Self {
            infill: Infill::read(keys, &tokenizer)?,
            brackets: Brackets::read(keys, &vocab, tokenizer.bos)?,
            tokenizer,
            recent_tools: RecentTools::default(),
            stop_spellings,
            framing_markers,
            call_markers,
            stop_tokens: vocab.stop_tokens,
            sampling: sampling(keys)?,
            template,
            vision: Err(ImageError::VisionOff),
            grammars: Grammars::default(),
        })
    }

    /// Turns on images. `hidden` is the width of the model's embeddings, and `None` says that it has no encoder.
    pub fn enable_vision(&mut self, config: Option<&VisionConfig>, hidden: usize) -> Result<(), store::Error> {
        let vision = config.map(|config| Vision::read(config, hidden, &self.tokenizer)).transpose()?;
        self.vision = vision.ok_or(ImageError::NoEncoder);
        Ok(())
    }

    /// The chat template's source, and whether it has the model reason.
    pub fn template(&self) -> Option<(&str, bool)> {
        self.template.as_ref().ok().map(|template| (template.source.as_str(), template.framing.has_reasoning()))
    }

    /// `None` without a usable template.
    pub fn tool_syntax(&self) -> Option<ToolSyntax> {
        let template = self.template.as_ref().ok()?;
        let syntax = &template.syntax;
        Some(ToolSyntax { name: known::name(syntax), example: syntax.example(), is_own: template.has_own_syntax })
    }

    /// The control tokens that mark reasoning and calls. They count as their spelling, and any other as nothing.
    pub fn markers(&self) -> Vec<Token> {
        [&self.framing_markers[..], &self.call_markers].concat()
    }

    /// The prompt's length, which may be past the `context`.
    pub fn count(&self, conversation: &Conversation, context: usize, interest: &Interest) -> Result<usize, Error> {
        let template = self.template.as_ref().map_err(Error::clone)?;
        Ok(self.encode(template, conversation, context, interest)?.tokens.len())
    }

    /// The prompt as the template writes it, without the tokens of any image.
    pub fn prompt_text(
        &self,
        conversation: &Conversation,
        context: usize,
        interest: &Interest,
    ) -> Result<String, Error> {
        let template = self.template.as_ref().map_err(Error::clone)?;
        Ok(guard::remove(&self.render(template, conversation, context, interest)?.0).into())
    }

    pub fn can_infill(&self) -> bool {
        self.infill.is_some()
    }

    /// A prompt that is this text and no more.
    pub fn raw_prompt(&self, text: &str, context: usize) -> Result<Prompt, Error> {
        weigh(text, context)?;
        let mut tokens = self.tokenizer.encode(text);
        self.tokenizer.add_bos(&mut tokens);
        Prompt::raw(tokens, context)
    }

    pub fn infill_prompt(&self, gap: &Gap, context: usize) -> Result<Prompt, Error> {
        let infill = self.infill.as_ref().ok_or(Error::NoInfill)?;
        let files = gap.files.iter().flat_map(|(name, text)| [name, text]);
        weigh(&String::from_iter(files.chain([&gap.prefix, &gap.suffix, &gap.start]).map(String::as_str)), context)?;
        let prompt = Prompt::raw(infill.encode(gap, &self.tokenizer), context)?;
        Ok(Prompt { stop_tokens: infill.stop_tokens.clone(), ..prompt })
    }

    pub fn prompt(&self, conversation: &Conversation, context: usize, interest: &Interest) -> Result<Prompt, Error> {
        if let Some(with_tools) = self.recent_tools.restore(conversation)
            && let Ok(prompt) = self.prompt(&with_tools, context, interest)
            && prompt.tokens.len() + SUMMARY_TOKENS.min(context / 8) < context
        {
            return Ok(prompt);
        }
        let template = self.template.as_ref().map_err(Error::clone)?;
        let Encoded { tokens, images, opening } = self.encode(template, conversation, context, interest)?;
        // Before the grammar, whose cost grows with the tools.
        let raw = Prompt::raw(tokens, context)?;
        let is_continued = !conversation.prefill.is_empty();
        if is_continued && (conversation.format.is_some() || conversation.tool_choice.is_forced()) {
            return Err(Error::ConstrainedPrefill);
        }
        self.recent_tools.record(conversation);
        // Tools that must not be called stay in the prompt, and so in the prefix cache.
        let has_tools = !conversation.tools.is_empty();
        let forbids_calls = has_tools && conversation.tool_choice == ToolChoice::None;
        let banned = if forbids_calls { self.call_token(template) } else { None };
        let mut answer = self.grammars.get(conversation, &template.syntax, &template.framing, interest)?;
        if answer.is_none() && forbids_calls && banned.is_none() && !is_continued {
            answer = Some(AnswerRules::without_calls(&template.syntax, &template.framing).into());
        }
        let grammar = |opening| answer.as_ref().map(|answer| answer.grammar(opening, &template.framing));
        let after_reasoning = (opening != Opening::Answer).then(|| AfterReasoning {
            closing: self.tokenizer.encode(&template.framing.reasoning_end.text),
            grammar: grammar(Opening::Answer),
        });
        let grammar = grammar(opening);
        let rules = Rules {
            opening,
            framing: template.framing.clone(),
            syntax: has_tools.then(|| template.syntax.clone()),
            tools: conversation.tools.as_slice().into(),
            constrained: answer.is_some_and(|answer| !answer.is_free),
            json_text: conversation.format.is_some(),
            trim_start: self.tokenizer.prefixes_space() && !is_continued,
        };
        let calls = match conversation.tool_choice {
            ToolChoice::None => Calls::None,
            _ if conversation.single_call => Calls::One,
            _ => Calls::Many,
        };
        let promises = Promises::new(conversation.format.clone(), rules.tools.clone());
        let markers = if has_tools { self.markers() } else { self.framing_markers.clone() };
        let parser = OutputParser::new(rules, calls, markers);
        Ok(Prompt { images, grammar, promises, banned, parser, after_reasoning, ..raw })
    }

    /// The prompt lengths at which a turn ends.
    pub fn turn_ends(&self, prompt: &[Token]) -> Vec<usize> {
        (1..).zip(prompt).filter(|(_, token)| self.stop_tokens.contains(token)).map(|(length, _)| length).collect()
    }

    /// How many turns have ended with the user's last message. `None` if nothing follows that.
    pub fn turns_to_last_user(&self, conversation: &Conversation, interest: &Interest) -> Option<usize> {
        let messages = &conversation.messages;
        let count = 1 + messages.iter().rposition(|message| matches!(message, Message::User(_)))?;
        if count == messages.len() {
            return None;
        }
        // Only the template knows how many turns it makes of the messages.
        let mut shortened = conversation.clone();
        shortened.messages.truncate(count);
        let text = self.template.as_ref().ok()?.render(&shortened, &self.tokenizer.guard, interest).ok()?;
        Some(self.stop_spellings.iter().map(|spelling| text.matches(spelling).count()).sum())
    }

    fn render(
        &self,
        template: &Template,
        conversation: &Conversation,
        context: usize,
        interest: &Interest,
    ) -> Result<(String, Opening), Error> {
        // Rendering takes time with the square of the messages, and each of them takes a token at least.
        let messages = conversation.messages.len();
        if messages > context.max(ALWAYS_COUNTED_MESSAGES) {
            return Err(Error::TooLong { tokens: messages * USUAL_TOKENS_PER_MESSAGE, limit: context });
        }
        let guard = &self.tokenizer.guard;
        let mut text = template.render(conversation, guard, interest)?;
        let opening = template.framing.opening(&text);
        if conversation.prefill.is_empty() {
            return Ok((text, opening));
        }
        if opening == Opening::Reasoning {
            text.push_str(&template.framing.reasoning_end.text);
        }
        text.push_str(template.framing.text_start());
        Ok((text + &guard.model(&conversation.prefill), Opening::Answer))
    }

    /// Images are decoded and placed only if the tokens fit the context.
    fn encode(
        &self,
        template: &Template,
        conversation: &Conversation,
        context: usize,
        interest: &Interest,
    ) -> Result<Encoded, Error> {
        let images = conversation.pictures().count();
        let check_header = |number: usize, picture: &Picture| {
            self.vision.as_ref().map_err(ImageError::clone)?;
            if number + MAX_IMAGES < images {
                return Err(ImageError::TooMany { images, limit: MAX_IMAGES });
            }
            vision::dimensions(&picture.file).map(drop)
        };
        if let Some(noted) = conversation.with_notes(check_header)? {
            return self.encode(template, &noted, context, interest);
        }
        let (text, opening) = self.render(template, conversation, context, interest)?;
        weigh(&text, context)?;
        let Some(vision) = self.vision.as_ref().ok().filter(|_| images > 0) else {
            return Ok(Encoded { tokens: self.tokenizer.encode_prompt(&text), images: Vec::new(), opening });
        };
        let (text, shown) = vision.expand(&text, conversation)?;
        let tokens = self.tokenizer.encode_prompt(&text);
        if tokens.len() >= context {
            return Ok(Encoded { tokens, images: Vec::new(), opening });
        }
        let scope = &conversation.cache_scope;
        if let Some(noted) = conversation.with_notes(|_, picture| vision.check(picture, scope))? {
            return self.encode(template, &noted, context, interest);
        }
        Ok(Encoded { images: vision.place(shown, &tokens, scope)?, tokens, opening })
    }

    fn call_token(&self, template: &Template) -> Option<Token> {
        self.tokenizer.token(template.syntax.call_tag().filter(|tag| !template.framing.spells(tag))?)
    }
}

impl Prompt {
    /// The `context` must have room for these tokens and one more.
    pub fn raw(tokens: Vec<Token>, context: usize) -> Result<Self, Error> {
        if tokens.len() >= context {
            return Err(Error::TooLong { tokens: tokens.len(), limit: context });
        }
        Ok(Self {
            tokens,
            images: Vec::new(),
            grammar: None,
            promises: Promises::default(),
            banned: None,
            parser: OutputParser::new(Rules::default(), Calls::Many, Vec::new()),
            stop_tokens: Vec::new(),
            after_reasoning: None,
        })
    }
}

/// Some models have a second template for conversations with tools.
fn own_template(keys: &Metadata) -> Result<Option<String>, store::Error> {
    let plain: Option<&str> = keys.get("tokenizer.chat_template")?;
    let with_tools: Option<&str> = keys.get("tokenizer.chat_template.tool_use")?;
    let (Some(plain), Some(with_tools)) = (plain, with_tools) else {
        return Ok(plain.or(with_tools).map(String::from));
    };
    // Jinja drops one line break at the end of a template, and one after each of these tags.
    let [plain, with_tools] = [plain, with_tools].map(|source| source.strip_suffix('\n').unwrap_or(source));
    let condition = "{% if tools or messages | selectattr('tool_calls') | list %}";
    Ok(Some(format!("{condition}\n{with_tools}{{% else %}}\n{plain}{{% endif %}}")))
}

/// Refuses a text that is far past the context, with an estimate of its tokens.
fn weigh(text: &str, context: usize) -> Result<(), Error> {
    if text.len() > ALWAYS_COUNTED_BYTES.max(context * MAX_BYTES_PER_TOKEN) {
        return Err(Error::TooLong { tokens: text.len() / USUAL_BYTES_PER_TOKEN, limit: context });
    }
    Ok(())
}

/// What the model's files leave open is as in llama.cpp.
fn sampling(keys: &Metadata) -> Result<Sampling, store::Error> {
    let key = |name: &str| format!("general.sampling.{name}");
    let number = |name: &str, range: std::ops::RangeInclusive<f32>, default: f32| {
        let value = keys.get::<f32>(&key(name))?;
        Ok::<_, store::Error>(value.filter(|value| range.contains(value)).unwrap_or(default))
    };
    for name in ["mirostat", "xtc_probability"] {
        if number(name, 0.0..=f32::MAX, 0.0)? > 0.0 {
            tracing::warn!("the model's {} asks for a sampler that Strata lacks, so it is left out", key(name));
        }
    }
    let top_k = keys.get::<i64>(&key("top_k"))?.unwrap_or(40);
    Ok(Sampling {
        temperature: number("temp", 0.0..=f32::MAX, 0.8)?,
        top_k: usize::try_from(top_k).ok().filter(|&count| count > 0),
        top_p: number("top_p", 0.0..=1.0, 0.95)?,
        min_p: number("min_p", 0.0..=1.0, 0.05)?,
        repetition_penalty: number("penalty_repeat", f32::MIN_POSITIVE..=f32::MAX, 1.0)?,
        // A negative count means no limit.
        penalty_last_n: keys.get::<i64>(&key("penalty_last_n"))?.and_then(|count| count.try_into().ok()),
        ..Sampling::default()
    })
}
