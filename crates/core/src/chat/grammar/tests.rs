//! Runs the grammars in the engine's matcher, over a vocabulary of single bytes.

use serde_json::{Value, json};

use super::*;
use crate::chat::output::{Calls, Rules as ParserRules};
use crate::chat::syntax::known::samples::{ALL, GEMMA, GLM, GRANITE, HERMES, LLAMA3, Sample, XML};
use crate::chat::{Call, ChatModel, Event, OutputParser, ToolInput};
use crate::engine;
use crate::engine::grammar::Constraint;
use crate::protocol::engine::{JobError, Token};
use crate::store::Metadata;
use crate::store::vocab::{Vocab, byte_char};

const STOP: Token = 256;
/// `<|tool_call|>`
const MARKER: Token = 258;
/// Wider than the vocabulary, as real models' logits are.
const WIDTH: usize = 264;

fn keys() -> Metadata {
    let mut keys = Metadata::default();
    let added = ["<|im_end|>", "<|im_start|>", "<|tool_call|>", "<tool_call>", "</think>"].map(String::from);
    keys.set("tokenizer.ggml.model", "gpt2");
    keys.set("tokenizer.ggml.pre", "qwen2");
    keys.set("tokenizer.ggml.merges", Vec::<String>::new());
    keys.set("tokenizer.ggml.tokens", Vec::from_iter((0..=255).map(|byte| byte_char(byte).to_string()).chain(added)));
    keys.set("tokenizer.ggml.token_type", [vec![1; 256], vec![3, 3, 3, 4, 4]].concat());
    keys
}

fn start(grammar: &Grammar, stop_tokens: &[Token]) -> Result<Constraint, JobError> {
    engine::grammar::Grammars::new(&Vocab::read(&keys()).unwrap(), &[MARKER], WIDTH).start(grammar.clone(), stop_tokens)
}

fn try_write(conversation: &Conversation, syntax: Sample) -> Result<Arc<AnswerRules>, Error> {
    Grammars::default().get(conversation, syntax, &Framing::think(), &Interest::default()).map(Option::unwrap)
}

fn write(conversation: &Conversation, syntax: Sample, opening: Opening) -> Grammar {
    try_write(conversation, syntax).unwrap().grammar(opening, &Framing::think())
}

fn allowed(constraint: &mut Constraint) -> Vec<Token> {
    let mut logits = [0.0; WIDTH];
    constraint.mask(&mut logits).unwrap();
    (0..WIDTH as Token).filter(|&token| logits[token as usize] == 0.0).collect()
}

fn accepts(grammar: &Grammar, answer: &str) -> bool {
    let mut constraint = start(&Grammar { is_promised: true, ..grammar.clone() }, &[STOP]).unwrap();
    let tokens = ChatModel::from_keys(&keys(), None).unwrap().tokenizer.encode(answer);
    tokens
        .into_iter()
        .chain([STOP])
        .all(|token| allowed(&mut constraint).contains(&token) && constraint.accept(token).is_ok())
}

fn with_tool(input: ToolInput, tool_choice: ToolChoice) -> Conversation {
    let tool = Tool { name: "plan".into(), description: None, input, strict: true };
    Conversation { tools: vec![tool], tool_choice, ..Conversation::default() }
}

fn plan() -> ToolInput {
    ToolInput::Json(json!({
        "type": "object",
        "properties": {
            "city": { "enum": ["Oslo", "Lima"] },
            "code": { "type": "string", "pattern": "^[a-c]{2}$" },
            "days": { "type": ["integer", "null"], "minimum": 1, "maximum": 9 },
            "stops": { "type": "array", "items": { "$ref": "#/$defs/flag" }, "maxItems": 2 },
            "note": { "type": "string", "maxLength": 3 },
        },
        "required": ["city", "code", "days", "stops"],
        "$defs": { "flag": { "type": "boolean" } },
    }))
}

fn written(syntax: Sample, city: &str) -> String {
    let arguments = json!({ "city": city, "code": "ab", "days": 2, "stops": [true, false] });
    call(syntax, arguments)
}

fn with_format(schema: Value) -> Conversation {
    Conversation { format: Some(schema), ..Conversation::default() }
}

fn with_loose_tool(schema: Value) -> Conversation {
    let mut conversation = with_tool(ToolInput::Json(schema), ToolChoice::Required);
    conversation.tools[0].strict = false;
    conversation
}

fn call(syntax: Sample, arguments: Value) -> String {
    syntax.write(&[Call { id: String::new(), name: "plan".into(), arguments: arguments.as_object().unwrap().clone() }])
}

fn fault(conversation: &Conversation, syntax: Sample) -> Option<Fault> {
    match try_write(conversation, syntax) {
        Err(Error::Schema { fault, .. }) => Some(fault),
        _ => None,
    }
}

#[test]
fn random_walks_under_a_forced_call_parse_to_valid_arguments() {
    let model = ChatModel::from_keys(&keys(), None).unwrap();
    let conversation = with_tool(plan(), ToolChoice::Required);
    let mut random = fastrand::Rng::with_seed(4);
    for syntax in ALL.repeat(20) {
        let mut constraint = start(&write(&conversation, syntax, Opening::Answer), &[STOP]).unwrap();
        let rules = ParserRules {
            syntax: Some((*syntax).clone()),
            tools: conversation.tools.as_slice().into(),
            ..Default::default()
        };
        let mut parser = OutputParser::new(rules, Calls::Many, vec![MARKER]);
        let mut events = Vec::new();
        loop {
            let token = random.choice(allowed(&mut constraint)).unwrap();
            if token == STOP {
                break;
            }
            constraint.accept(token).unwrap();
            events.extend(parser.push(token, &model.tokenizer));
        }
        events.extend(parser.finish(false));
        assert_eq!(events.last(), Some(&Event::CallEnd), "{}: {events:?}", syntax.example());
        for call in events.split_inclusive(|event| *event == Event::CallEnd) {
            assert_eq!(call[0], Event::Call("plan".into()));
            let text: String = call
                .iter()
                .filter_map(|event| if let Event::Arguments(text) = event { Some(&**text) } else { None })
                .collect();
            let arguments: Value = serde_json::from_str(&text).unwrap();
            let code = arguments["code"].as_str().unwrap();
            let days = &arguments["days"];
            assert!(arguments["city"] == "Oslo" || arguments["city"] == "Lima", "{text}");
            assert!(code.len() == 2 && code.chars().all(|letter| "abc".contains(letter)), "{text}");
            assert!(days.is_null() || (1..=9).contains(&days.as_u64().unwrap()), "{text}");
            assert!(arguments["stops"].as_array().unwrap().iter().all(Value::is_boolean), "{text}");
            assert!(arguments.get("note").is_none_or(|note| note.as_str().unwrap().chars().count() <= 3), "{text}");
        }
    }
}

#[test]
fn a_strict_tool_leaves_text_free_and_holds_its_calls() {
    for syntax in ALL.iter().copied() {
        let lark = write(&with_tool(plan(), ToolChoice::Auto), syntax, Opening::Answer);
        assert!(accepts(&lark, "No call <here>.\n"), "{}", syntax.example());
        assert!(accepts(&lark, &written(syntax, "Oslo")), "{}", syntax.example());
        assert!(!accepts(&lark, &written(syntax, "Rome")), "{}", syntax.example());
        assert_eq!(accepts(&lark, &format!("Sure.\n{}", written(syntax, "Rome"))), std::ptr::eq(syntax, LLAMA3));
        assert_eq!(accepts(&lark, "<function=other>"), !std::ptr::eq(syntax, XML));
    }
}

#[test]
fn reasoning_comes_before_the_constrained_part() {
    let conversation = with_tool(plan(), ToolChoice::Named("plan".into()));
    let call = written(XML, "Lima");
    let open = write(&conversation, XML, Opening::Reasoning);
    let either = write(&conversation, XML, Opening::Either);
    assert!(accepts(&open, &format!("Maybe <tool_call>.\n</think>\n\n{call}")));
    assert!(!accepts(&open, "Hm.\n</think>\n\nNo."));
    assert!(!accepts(&open, &format!("</think>{call}\n{call}")));
    assert!(accepts(&either, &call) && accepts(&either, &format!("<think>\nHm.\n</think>\n\n{call}")));
}

#[test]
fn a_custom_tools_grammar_holds_its_text() {
    let attempt = |syntax: Sample, grammar: &str, input: &str| {
        let mut conversation = with_tool(ToolInput::Text { grammar: Some(grammar.into()) }, ToolChoice::Required);
        conversation.tools[0].strict = false;
        accepts(&write(&conversation, syntax, Opening::Answer), &call(syntax, json!({ "input": input })))
    };
    for syntax in [XML, HERMES, GEMMA, GLM] {
        assert!(attempt(syntax, r#"start: "ls" | "pwd""#, "pwd") && !attempt(syntax, r#"start: "ls" | "pwd""#, "rm"));
        assert!(attempt(syntax, "not a grammar", "anything"));
    }
    let lines = "start: \"begin\" LF line+ \"end\" LF?\nline: \"+\" /(.*)/ LF\n%import common.LF";
    assert!(attempt(XML, lines, "begin\n+a \"b\"\nend\n") && !attempt(XML, lines, "begin\n-a\nend"));
    assert!(attempt(XML, lines, "begin\n+a\nend"));
}

/// Each with a value that it should allow once it is loosened.
fn unenforceable() -> Vec<(Value, Value)> {
    let nulls = json!({ "a": { "type": "null" }, "b": { "type": "null" }, "c": { "type": "null" } });
    vec![
        (json!({ "type": "string", "maxLength": 524_288 }), json!("aaa")),
        (json!({ "type": "string", "pattern": "\\S", "format": "no-such-format" }), json!("aaa")),
        (json!({ "type": "string", "pattern": "^(?!x)(a)\\1" }), json!("aaa")),
        (json!({ "type": "string", "pattern": "a?".repeat(20_000) }), json!("aaa")),
        (json!({ "type": "string", "minLength": 3, "maxLength": 1 }), json!("aaa")),
        (json!({ "oneOf": [{ "type": "string" }, { "maxLength": 9 }], "not": { "const": "b" } }), json!("aaa")),
        (json!({ "type": "str", "required": true, "enum": [] }), json!("aaa")),
        (json!({ "type": ["string", "number"], "maximum": f64::MAX }), json!("aaa")),
        (json!({ "$ref": "#/$defs/missing" }), json!("aaa")),
        (json!({ "$ref": "#/properties/hard", "type": "string" }), json!("aaa")),
        (json!({ "type": "array", "uniqueItems": true }), json!([])),
        (json!({ "properties": nulls, "minProperties": 2, "additionalProperties": false }), json!({})),
        (
            json!({ "type": "object", "patternProperties": { "a": true, "b": true }, "additionalProperties": false }),
            json!({ "ab": 1 }),
        ),
    ]
}

#[test]
fn a_tool_loses_only_the_keyword_that_cannot_be_enforced() {
    for (hard, value) in unenforceable() {
        let properties = json!({ "hard": hard, "n": { "type": "integer", "maximum": 5 } });
        let conversation = with_loose_tool(json!({ "properties": properties, "required": ["hard", "n"] }));
        for syntax in [XML, HERMES, GEMMA, GLM] {
            let grammar = write(&conversation, syntax, Opening::Answer);
            assert!(accepts(&grammar, &call(syntax, json!({ "hard": value, "n": 1 }))), "{} {hard}", syntax.example());
            assert!(!accepts(&grammar, &call(syntax, json!({ "hard": value, "n": 6 }))), "{} {hard}", syntax.example());
        }
    }
}

fn chain(length: usize, link: impl Fn(Value) -> Value) -> Value {
    let reference = |number: usize| json!({ "$ref": format!("#/$defs/{number}") });
    let mut definitions: Value = (0..length).map(|number| (number.to_string(), link(reference(number + 1)))).collect();
    definitions[length.to_string()] = json!({ "type": "integer" });
    json!({ "properties": { "n": { "type": "null" }, "rest": reference(0) }, "$defs": definitions })
}

#[test]
fn past_the_budget_a_promise_is_refused_and_another_tool_is_loosened() {
    let pair =
        |number| json!({ "anyOf": [{ "required": [format!("a{number}")] }, { "required": [format!("b{number}")] }] });
    let with_null = |rest: Value| json!({ "properties": { "n": { "type": "null" }, "rest": rest } });
    for (schema, expected) in [
        (chain(5_000, |next| json!({ "items": next })), Fault::TooDeep),
        (chain(200, |next| json!({ "not": next })), Fault::TooDeep),
        (with_null(json!({ "allOf": Vec::from_iter((0..40).map(pair)) })), Fault::TooLarge),
        (with_null(json!({ "enum": Vec::from_iter(0..60_000) })), Fault::TooLarge),
        (with_null(json!({ "pattern": "a?".repeat(20_000) })), Fault::LongPattern),
        (with_null(json!({ "$ref": "#/nowhere" })), Fault::Dangling("#/nowhere".into())),
    ] {
        assert_eq!(fault(&with_format(schema.clone()), HERMES), Some(expected.clone()));
        for syntax in ALL.iter().copied() {
            let strict = with_tool(ToolInput::Json(schema.clone()), ToolChoice::Auto);
            assert_eq!(fault(&strict, syntax), Some(expected.clone()));
            let grammar = write(&with_loose_tool(schema.clone()), syntax, Opening::Answer);
            assert!(accepts(&grammar, &call(syntax, json!({ "n": null }))), "{} {expected}", syntax.example());
            let is_held = !accepts(&grammar, &call(syntax, json!({ "n": 1 })));
            assert!(is_held || expected == Fault::TooLarge, "{} {expected}", syntax.example());
        }
    }
}

#[test]
fn shared_definitions_cost_once() {
    let doubling =
        chain(60, |next| json!({ "properties": { "a": next, "b": { "anyOf": [next, { "type": "null" }] } } }));
    let properties: Value = (0..3_000).map(|number| (format!("p{number}"), json!({ "$ref": "#/$defs/n" }))).collect();
    let wide = json!({ "properties": properties, "$defs": { "n": { "type": "integer" } } });
    for schema in [doubling, wide] {
        for syntax in [XML, HERMES, GEMMA, GLM] {
            let grammar =
                write(&with_tool(ToolInput::Json(schema.clone()), ToolChoice::Required), syntax, Opening::Answer);
            assert!(grammar.lark.len() < 5 * schema.to_string().len(), "{}: {}", syntax.example(), grammar.lark.len());
        }
    }
}

#[test]
fn a_custom_grammar_is_weighed_through_its_terminals() {
    let doubling: String = (0..15).map(|level| format!("T{level}: T{0} T{0}\n", level + 1)).collect();
    for grammar in [
        format!("start: T0\n{doubling}T15: \"a\"?"),
        format!("start: word\nword[lazy]: {}\"b\"", "\"a\"? ".repeat(5_000)),
        regex_grammar(&"a?".repeat(20_000)),
    ] {
        let conversation = with_tool(ToolInput::Text { grammar: Some(grammar) }, ToolChoice::Required);
        assert_eq!(fault(&conversation, XML), Some(Fault::LongPattern));
    }
}

#[test]
fn unchanged_tools_are_not_built_again_and_nothing_is_built_for_a_client_that_left() {
    let grammars = Grammars::default();
    let conversation = with_tool(plan(), ToolChoice::Required);
    let (waiter, interest) = Interest::new();
    let first = grammars.get(&conversation, XML, &Framing::think(), &interest).unwrap().unwrap();
    drop(waiter);
    assert!(Arc::ptr_eq(&first, &grammars.get(&conversation, XML, &Framing::think(), &interest).unwrap().unwrap()));
    assert!(
        grammars.get(&with_tool(plan(), ToolChoice::Named("plan".into())), XML, &Framing::think(), &interest).is_err()
    );
}

#[test]
fn a_grammar_that_cannot_be_followed_fails_a_promise_and_is_otherwise_lifted() {
    for lark in ["not a grammar", "start: \"a\" endless\nendless: endless"] {
        let follow = |is_promised| {
            let mut constraint = start(&Grammar { lark: lark.into(), is_promised, is_free: false }, &[STOP])?;
            let mut logits = [0.0; WIDTH];
            constraint.accept(Token::from(b'a'))?;
            constraint.mask(&mut logits).map(|()| logits)
        };
        assert_eq!(follow(false), Ok([0.0; WIDTH]));
        assert!(matches!(follow(true), Err(JobError::Grammar(_))));
    }
}

#[test]
fn without_stop_tokens_a_finished_grammar_repeats_the_models_own() {
    let mut constraint =
        start(&Grammar { lark: "start: \"a\"".into(), is_promised: true, is_free: false }, &[]).unwrap();
    for expected in [Token::from(b'a'), STOP, STOP] {
        assert_eq!(allowed(&mut constraint), [expected]);
        constraint.accept(expected).unwrap();
    }
}

#[test]
fn an_answer_without_calls_is_any_text_in_which_the_parser_finds_none() {
    let call = Call { id: String::new(), name: "plan".into(), arguments: Default::default() };
    for syntax in ALL.iter().copied() {
        let grammar = AnswerRules::without_calls(syntax, &Framing::think()).grammar(Opening::Answer, &Framing::think());
        for text in ["", " Done.", "It gave {\"name\": \"x\"} <tool> é\n"] {
            assert!(accepts(&grammar, text), "{}: {text}", syntax.example());
        }
        assert!(!accepts(&grammar, &syntax.write(std::slice::from_ref(&call))), "{}", syntax.example());
        for opening in syntax.openings.iter().filter(|opening| opening.first() != "{") {
            assert!(!accepts(&grammar, &format!("So: {}", opening.first())), "{}", syntax.example());
        }
        assert_eq!(accepts(&grammar, "\n[{}]"), !std::ptr::eq(syntax, GRANITE));
    }
}
