//! Runs the grammars in the engine's matcher, over a vocabulary of single bytes.

use serde_json::{Value, json};

use super::Syntax::{Granite, Hermes, Llama3, Xml};
use super::*;
use crate::chat::output::{Calls, Rules as ParserRules};
use crate::chat::{Call, ChatModel, Decoder, Event};
use crate::engine::grammar::Grammars;
use crate::protocol::engine::Token;
use crate::store::Metadata;
use crate::store::vocab::{Vocab, byte_char};

const STOP: Token = 256;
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

fn grammars() -> Grammars {
    Grammars::new(&Vocab::read(&keys()).unwrap(), WIDTH).unwrap()
}

fn accepts(lark: &str, answer: &str) -> bool {
    let mut constraint = grammars().start(lark, &[STOP]);
    let tokens = ChatModel::from_keys(&keys(), None).unwrap().tokenizer.encode(answer);
    tokens.into_iter().chain([STOP]).all(|token| {
        let mut logits = [0.0; WIDTH];
        constraint.mask(&mut logits);
        assert!(logits.contains(&f32::NEG_INFINITY), "the grammar was lifted:\n{lark}");
        constraint.accept(token);
        logits[token as usize] == 0.0
    })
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

fn written(syntax: Syntax, city: &str) -> String {
    let arguments = json!({ "city": city, "code": "ab", "days": 2, "stops": [true, false] });
    syntax.write(&[Call { id: String::new(), name: "plan".into(), arguments: arguments.as_object().unwrap().clone() }])
}

fn format_grammar(schema: Value) -> String {
    write(&Conversation { format: Some(schema), ..Conversation::default() }, Hermes, Opening::Answer).unwrap()
}

#[test]
fn random_walks_under_a_forced_call_parse_to_valid_arguments() {
    let (grammars, model) = (grammars(), ChatModel::from_keys(&keys(), None).unwrap());
    let conversation = with_tool(plan(), ToolChoice::Required);
    let mut random = fastrand::Rng::with_seed(4);
    for syntax in [Xml, Hermes, Granite, Llama3].repeat(25) {
        let mut constraint = grammars.start(&write(&conversation, syntax, Opening::Answer).unwrap(), &[STOP]);
        let rules =
            ParserRules { syntax: Some(syntax), tools: conversation.tools.as_slice().into(), ..Default::default() };
        let (mut decoder, mut events) = (Decoder::new(rules, Calls::Many), Vec::new());
        loop {
            let mut logits = [0.0; WIDTH];
            constraint.mask(&mut logits);
            let token =
                random.choice(Vec::from_iter((0..WIDTH).filter(|&token| logits[token] == 0.0))).unwrap() as Token;
            if token == STOP {
                break;
            }
            constraint.accept(token);
            events.extend(decoder.push(token, &model.tokenizer));
        }
        events.extend(decoder.finish(false));
        assert_eq!(events.last(), Some(&Event::CallEnd), "{syntax:?}: {events:?}");
        for call in events.split_inclusive(|event| *event == Event::CallEnd) {
            assert_eq!(call[0], Event::Call("plan".into()));
            let text: String = call
                .iter()
                .filter_map(|event| if let Event::Arguments(text) = event { Some(&**text) } else { None })
                .collect();
            let arguments: Value = serde_json::from_str(&text).unwrap();
            let (code, days) = (arguments["code"].as_str().unwrap(), &arguments["days"]);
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
    for syntax in [Xml, Hermes, Granite, Llama3] {
        let lark = write(&with_tool(plan(), ToolChoice::Auto), syntax, Opening::Answer).unwrap();
        assert!(accepts(&lark, "No call <here>.\n"), "{syntax:?}");
        assert!(accepts(&lark, &written(syntax, "Oslo")), "{syntax:?}");
        assert!(!accepts(&lark, &written(syntax, "Rome")), "{syntax:?}");
        assert_eq!(accepts(&lark, &format!("Sure.\n{}", written(syntax, "Rome"))), syntax == Llama3);
        assert_eq!(accepts(&lark, "<function=other>"), syntax != Xml);
    }
}

#[test]
fn reasoning_comes_before_the_constrained_part() {
    let (conversation, call) = (with_tool(plan(), ToolChoice::Named("plan".into())), written(Xml, "Lima"));
    let (open, either) =
        (write(&conversation, Xml, Opening::Reasoning).unwrap(), write(&conversation, Xml, Opening::Either).unwrap());
    assert!(accepts(&open, &format!("Maybe <tool_call>.\n</think>\n\n{call}")));
    assert!(!accepts(&open, "Hm.\n</think>\n\nNo."));
    assert!(!accepts(&open, &format!("</think>{call}\n{call}")));
    assert!(accepts(&either, &call) && accepts(&either, &format!("<think>\nHm.\n</think>\n\n{call}")));
}

#[test]
fn a_custom_tools_grammar_holds_its_text() {
    let attempt = |syntax: Syntax, grammar: &str, input: &str| {
        let conversation = with_tool(ToolInput::Text { grammar: Some(grammar.into()) }, ToolChoice::Required);
        let arguments = json!({ "input": input }).as_object().unwrap().clone();
        let answer = syntax.write(&[Call { id: String::new(), name: "plan".into(), arguments }]);
        accepts(&write(&conversation, syntax, Opening::Answer).unwrap(), &answer)
    };
    for syntax in [Xml, Hermes] {
        assert!(attempt(syntax, r#"start: "ls" | "pwd""#, "pwd") && !attempt(syntax, r#"start: "ls" | "pwd""#, "rm"));
        assert!(attempt(syntax, "not a grammar", "anything"));
    }
    let lines = "start: \"begin\" LF line+ \"end\" LF?\nline: \"+\" /(.*)/ LF\n%import common.LF";
    assert!(attempt(Xml, lines, "begin\n+a \"b\"\nend\n") && !attempt(Xml, lines, "begin\n-a\nend"));
    assert!(attempt(Xml, lines, "begin\n+a\nend"));
}

#[test]
fn schemas_lose_only_what_cannot_be_enforced() {
    for hard in [
        json!({ "type": "string", "maxLength": 524_288 }),
        json!({ "type": "string", "pattern": "\\S", "format": "no-such-format" }),
        json!({ "type": "string", "pattern": "^(?!x)(a)\\1" }),
        json!({ "type": "string", "minLength": 3, "maxLength": 1 }),
        json!({ "oneOf": [{ "type": "string" }, { "maxLength": 9 }], "not": { "const": "b" } }),
        json!({ "type": "str", "required": true }),
        json!({ "type": ["string", "number"], "maximum": f64::MAX }),
    ] {
        let properties = json!({ "pattern": hard, "n": { "type": "integer", "maximum": 5 } });
        let lark = format_grammar(json!({ "type": "object", "properties": properties, "required": ["pattern", "n"] }));
        assert!(accepts(&lark, "{\n  \"pattern\": \"aaa\",\n  \"n\": 1\n}"), "{hard}");
        assert!(!accepts(&lark, r#"{"pattern": "aaa", "n": 6}"#), "{hard}");
    }
}

#[test]
fn a_dangling_reference_leaves_the_shape() {
    let lark = format_grammar(json!({ "type": "array", "items": { "$ref": "#/$defs/missing" } }));
    assert!(accepts(&lark, "[1]") && !accepts(&lark, "1"));
}

#[test]
fn a_grammar_that_cannot_be_followed_is_lifted() {
    for lark in ["not a grammar", "start: \"a\" endless\nendless: endless"] {
        let (mut constraint, mut logits) = (grammars().start(lark, &[STOP]), [0.0; WIDTH]);
        constraint.accept(Token::from(b'a'));
        constraint.mask(&mut logits);
        assert_eq!(logits, [0.0; WIDTH]);
    }
}

#[test]
fn long_chains_of_references_do_not_overflow_the_stack() {
    for length in [199, 5_000] {
        let link = |at: usize| json!({ "type": "object", "properties": { "next": { "$ref": format!("#/$defs/{}", (at + 1) % length) } } });
        let definitions: Value = (0..length).map(|at| (at.to_string(), link(at))).collect();
        let lark = format_grammar(json!({ "type": "object", "$ref": "#/$defs/0", "$defs": definitions }));
        assert!(accepts(&lark, r#"{"next": {}}"#) && !accepts(&lark, "[]"));
    }
}

#[test]
fn without_stop_tokens_a_finished_grammar_repeats_the_models_own() {
    let mut constraint = grammars().start("start: \"a\"", &[]);
    for expected in [Token::from(b'a'), STOP, STOP] {
        let mut logits = [0.0; WIDTH];
        constraint.mask(&mut logits);
        assert_eq!(Vec::from_iter((0..WIDTH as Token).filter(|&token| logits[token as usize] == 0.0)), [expected]);
        constraint.accept(expected);
    }
}
