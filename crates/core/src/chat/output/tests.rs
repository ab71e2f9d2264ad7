use serde_json::{Value, json};

use super::Event::{Arguments, Call, CallEnd, Reasoning, Text};
use super::*;
use crate::chat::framing::Framing;
use crate::chat::syntax::known::samples::{ALL, GEMMA, GLM, GRANITE, HERMES, LLAMA3, MISTRAL, PYTHON, Sample, XML};
use crate::chat::{Tool, ToolInput};

fn rules(syntax: Sample) -> Rules {
    let properties = json!({
        "path": { "type": "string" },
        "count": { "type": "integer" },
        "force": { "type": "boolean" },
        "note": { "anyOf": [{ "type": "string" }, { "type": "null" }] },
        "edits": { "type": "array", "items": { "$ref": "#/$defs/edit" } },
    });
    let edit = json!({ "type": "object", "properties": { "line": { "type": "integer" } } });
    let schema = json!({ "type": "object", "properties": properties, "$defs": { "edit": edit } });
    let tool = |name: &str, input| Tool { name: name.into(), description: None, input, strict: false };
    let tools = [tool("edit", ToolInput::Json(schema)), tool("patch", ToolInput::Text { grammar: None })];
    Rules { syntax: Some((*syntax).clone()), framing: Framing::think().into(), tools: tools.into(), ..Rules::default() }
}

fn read<'a>(mut parser: OutputParser, pieces: impl IntoIterator<Item = &'a [u8]>, cut: bool) -> Vec<Event> {
    let mut all = Events::default();
    for event in pieces.into_iter().flat_map(|piece| parser.push_bytes(piece)) {
        all.push(event);
    }
    for event in parser.finish(cut) {
        all.push(event);
    }
    all.0
}

fn parse(rules: Rules, answer: &str) -> Vec<Event> {
    read(OutputParser::new(rules, Calls::Many, Vec::new()), [answer.as_bytes()], false)
}

fn call(name: &str, arguments: &str) -> Vec<Event> {
    vec![Call(name.into()), Arguments(arguments.into()), CallEnd]
}

fn xml(name: &str, parameters: &[(&str, &str)]) -> String {
    let lines: Vec<_> =
        parameters.iter().map(|(key, value)| format!("<parameter={key}>\n{value}\n</parameter>\n")).collect();
    format!("<tool_call>\n<function={name}>\n{}</function>\n</tool_call>", lines.concat())
}

#[test]
fn reasoning_text_and_parallel_calls() {
    let answer = format!("Plan.\n</think>\n\nOn it.\n\n{}\n{}\n", xml("edit", &[("path", "a")]), xml("edit", &[]));
    let said = vec![Reasoning("Plan.".into()), Text("On it.".into())];
    let expected = [said, call("edit", r#"{"path": "a"}"#), call("edit", "{}")].concat();
    assert_eq!(parse(Rules { opening: Opening::Reasoning, ..rules(XML) }, &answer), expected);
    assert_eq!(parse(Rules { opening: Opening::Either, ..rules(XML) }, &format!("\n<think>\n{answer}")), expected);
}

#[test]
fn a_call_ends_reasoning_that_the_model_left_open() {
    let events =
        parse(Rules { opening: Opening::Reasoning, ..rules(XML) }, &format!("Plan.\n{}\n</think>", xml("edit", &[])));
    assert_eq!(events, [vec![Reasoning("Plan.".into())], call("edit", "{}")].concat());
}

#[test]
fn bare_values_get_their_schemas_types() {
    for (key, written, typed) in [
        ("path", "12", r#""12""#),
        ("path", " a\n\"b\"\n", r#"" a\n\"b\"\n""#),
        ("path", "a\n</parameter>\nb </function>", r#""a\n</parameter>\nb </function>""#),
        ("path", "", r#""""#),
        ("count", "12", "12"),
        ("count", "12.0", "12"),
        ("count", "1e999", "1.7976931348623157e+308"),
        ("count", "many", r#""many""#),
        ("force", "True", "true"),
        ("note", "null", "null"),
        ("note", "12", r#""12""#),
        ("note", "nullable", r#""nullable""#),
        ("edits", r#"[{"line": "3"}]"#, r#"[{"line":3}]"#),
        ("edits", r#"[{'line': None, 'to': 'it\'s "\x41"'}]"#, r#"[{"line":null,"to":"it's \"A\""}]"#),
        ("undeclared", "[123456789012345678901234567890]", "[123456789012345678901234567890]"),
    ] {
        assert_eq!(
            parse(rules(XML), &xml("edit", &[(key, written)])),
            call("edit", &format!("{{\"{key}\": {typed}}}"))
        );
    }
}

#[test]
fn json_calls_as_models_really_write_them() {
    for (syntax, answer) in [
        (HERMES, "<tool_call>\n{\"name\": \"edit\", \"arguments\": {\"count\": 2}}\n</tool_call>"),
        (HERMES, r#"<tool_call>{"name": "edit", "arguments": "{\"count\": 2}"}</tool_call>"#),
        (HERMES, r#"<tool_call>{"name": "edit", "arguments": {"count": 2}</tool_call>"#),
        (HERMES, r#"<tool_call>{"name": "edit", "arguments": {"count": 2,}}}"#),
        (GRANITE, r#"<|tool_call|>[{"name": "edit", "arguments": {"count": 2}}]"#),
        (GRANITE, r#"<tool_call>[{"arguments": {"count": 2}, "name": "edit"}]"#),
        (GRANITE, "[{\n  \"arguments\": {\"count\": 2},\n  \"name\": \"edit\"\n}]"),
        (GRANITE, r#"{"name": "edit", "arguments": {"count": 2}}"#),
        (LLAMA3, r#"{"name": "edit", "parameters": {"count": "2"}}"#),
        (LLAMA3, r#"<|python_tag|>{"type": "function", "name": "edit", "parameters": {"count": 2}}"#),
        (XML, "<function=edit>\n<parameter=count>\n2\n</function>\n</tool_call>"),
        (GLM, "<tool_call>edit\n<arg_key>count</arg_key>\n<arg_value>2</arg_value>\n</tool_call>"),
        (GLM, r#"<tool_call>{"name": "edit", "arguments": {"count": 2}}</tool_call>"#),
        (MISTRAL, r#"[TOOL_CALLS]edit[ARGS] {"count":2}"#),
        (GEMMA, r#"<|tool_call>call:edit{ "count": <|"|>2<|"|>, }"#),
        (PYTHON, "<|tool_call_start|>[edit(count = 2,)]<|tool_call_end|>"),
    ] {
        assert_eq!(parse(rules(syntax), answer), call("edit", r#"{"count": 2}"#), "{answer}");
    }
}

#[test]
fn loose_escapes_become_valid_json() {
    let answer = "<tool_call>{\"name\": \"edit\", \"arguments\": {\"path\": \"\\d\n\\ud83e\\udda9\\ud83e\"}}";
    assert_eq!(parse(rules(HERMES), answer), call("edit", "{\"path\": \"\\\\d\\n🦩\u{FFFD}\"}"));
}

#[test]
fn a_custom_tool_gets_bare_text() {
    assert_eq!(parse(rules(XML), &xml("patch", &[("input", "a \"b\"\nc")])), call("patch", "a \"b\"\nc"));
    let json = r#"<tool_call>{"name": "patch", "arguments": {"input": "a \"b\"\nc"}}</tool_call>"#;
    assert_eq!(parse(rules(HERMES), json), call("patch", "a \"b\"\nc"));
}

#[test]
fn what_only_looks_like_markup_is_text() {
    for (syntax, answer) in [
        (XML, " a < b, <tool and <tool_call> tags \n"),
        (XML, "Write <function=\nor <tool_call>"),
        (HERMES, "<thinker> </think> <tool_ca"),
        (LLAMA3, r#"{"name": "Ada", "born": 1815}"#),
        (LLAMA3, r#"{"city": "Oslo"} {"name": "edit"}"#),
        (LLAMA3, "{"),
        (GRANITE, r#" [{"name": "Ada"}]"#),
        (GRANITE, "[<function=edit>](link)"),
        (GRANITE, "[ ["),
        (GLM, "The <tool_call> tag comes before <arg_key>."),
    ] {
        assert_eq!(parse(Rules { opening: Opening::Either, ..rules(syntax) }, answer), [Text(answer.into())]);
    }
}

#[test]
fn a_call_without_a_name_loses_its_tags_and_keeps_its_text() {
    assert_eq!(parse(rules(HERMES), "<tool_call>{oops}</tool_call>"), [Text("{oops}".into())]);
    assert_eq!(parse(rules(GRANITE), "<|tool_call|>Sorry."), [Text("Sorry.".into())]);
    assert_eq!(parse(rules(GRANITE), "<tool_call>[]"), [Text("[]".into())]);
}

#[test]
fn arguments_stream_and_a_broken_off_call_never_ends() {
    let started = [Call("edit".into()), Arguments(r#"{"path": "some/lo"#.into())];
    for (syntax, start) in [
        (XML, "<tool_call>\n<function=edit>\n<parameter=path>\nsome/lo"),
        (HERMES, r#"<tool_call>{"name": "edit", "arguments": {"path": "some/lo"#),
    ] {
        assert_eq!(OutputParser::new(rules(syntax), Calls::Many, Vec::new()).push_bytes(start.as_bytes()), started);
        for cut in [false, true] {
            assert_eq!(
                read(OutputParser::new(rules(syntax), Calls::Many, Vec::new()), [start.as_bytes()], cut),
                started
            );
        }
    }
}

#[test]
fn stop_strings_apply_to_text_alone() {
    let stopping = |answer: &str| {
        let mut parser =
            OutputParser::new(Rules { opening: Opening::Reasoning, ..rules(XML) }, Calls::Many, Vec::new());
        parser.stop_at(&["abcd".into(), "bc".into(), "xy".into()]);
        read(parser, answer.as_bytes().chunks(1), false)
    };
    assert_eq!(stopping("xy</think>1 abcd"), [Reasoning("xy".into()), Text("1 a".into())]);
    assert_eq!(stopping("</think>xxz x"), [Text("xxz x".into())]);
    let events = stopping(&format!("</think>x{}", xml("edit", &[("path", "xy")])));
    assert_eq!(events, [vec![Text("x".into())], call("edit", r#"{"path": "xy"}"#)].concat());
}

#[test]
fn bytes_that_are_no_character() {
    let events = read(
        OutputParser::new(Rules::default(), Calls::Many, Vec::new()),
        [b"a\xF0\x9F".as_slice(), b"\xA6\xA9\xFFb\xF0\x9F"],
        true,
    );
    assert_eq!(events, [Text("a🦩\u{FFFD}b".into())]);
}

#[rustfmt::skip]
const FRAGMENTS: [&str; 48] = [
    "<think>", "</think>", "<tool_call>", "</tool_call>", "<|tool_call|>", "<|python_tag|>", "<function=edit>", "<function=",
    "</function>", "<parameter=path>", "<parameter=count>", "<parameter=note>", "</parameter>", "{\"name\": \"edit\"",
    ", \"arguments\": {", "\"path\": \"", "\"count\": ", "{", "}", "[", "]", "\"", ",", "\\", "\\ud83e", "\n", " ", "<", ">",
    "7", "null", "word", "é", "🦩", "<tool_", "</param", "<|tool_call>call:edit{", "path:", "<|\"|>", "<tool_call|>",
    "<|tool_call_start|>[edit(", "path='", ")", "[TOOL_CALLS]edit", "[ARGS]", "<tool_call>edit",
    "<arg_key>path</arg_key><arg_value>", "</arg_value>",
];

fn soup(random: &mut fastrand::Rng, fragments: &[&str]) -> String {
    (0..random.usize(..24)).map(|_| fragments[random.usize(..fragments.len())]).collect()
}

#[test]
fn any_split_gives_the_same_events_and_whole_calls_are_json() {
    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..20_000 {
        let opening = [Opening::Answer, Opening::Reasoning, Opening::Either][round % 3];
        let rules = Rules { opening, ..rules(ALL[round % ALL.len()]) };
        let answer = soup(&mut random, &FRAGMENTS);
        let cut = random.bool();
        let parser = || {
            let mut parser = OutputParser::new(rules.clone(), Calls::Many, Vec::new());
            parser.stop_at(&["word7".into(), "é🦩".into()]);
            parser
        };
        let whole = read(parser(), [answer.as_bytes()], cut);
        let pieces = answer.as_bytes().split_inclusive(|_| random.u8(..3) == 0).collect::<Vec<_>>();
        assert_eq!(read(parser(), pieces, cut), whole, "{answer:?}");
        for pair in whole.windows(2).filter(|pair| pair[1] == CallEnd) {
            let is_object = |text| serde_json::from_str::<Value>(text).is_ok_and(|value| value.is_object());
            assert!(matches!(&pair[0], Arguments(text) if is_object(text)), "{answer:?} gave {whole:?}");
        }
    }
}

#[test]
fn text_without_a_call_is_never_lost() {
    let mut random = fastrand::Rng::with_seed(2);
    let fragments =
        ["<", "<tool_", "<tool_call> x", "<think ", "</think>", "{", "[", "\"name\"", ":", "}", " ", "\n", "🦩"];
    for round in 0..5_000 {
        let answer = format!("{}.", soup(&mut random, &fragments));
        assert_eq!(parse(Rules { opening: Opening::Either, ..rules(ALL[round % ALL.len()]) }, &answer), [Text(answer)]);
    }
}

#[test]
fn written_calls_read_back_and_no_cut_leaks_markup() {
    let mut random = fastrand::Rng::with_seed(3);
    let fragments = ["\"", "\\", "\n", " ", "}", "<", "🦩", "7", "<tool_call>", "</think>", "</parameter>x", "\t"];
    for round in 0..400 {
        let syntax = ALL[round % ALL.len()];
        let arguments = json!({ "path": soup(&mut random, &fragments), "count": round, "edits": [{ "line": 1 }] });
        let written = crate::chat::Call {
            id: String::new(),
            name: "edit".into(),
            arguments: arguments.as_object().unwrap().clone(),
        };
        let answer = syntax.write(&[written.clone(), written]);
        let events = parse(rules(syntax), &answer);
        assert_eq!(events.len(), 6, "{answer:?} gave {events:?}");
        for each in events.chunks(3) {
            let [Call(_), Arguments(text), CallEnd] = each else { panic!("{answer:?} gave {events:?}") };
            assert_eq!(serde_json::from_str::<Value>(text).unwrap(), arguments);
        }
        let start = &answer.as_bytes()[..random.usize(..answer.len())];
        let events = read(
            OutputParser::new(Rules { constrained: true, ..rules(syntax) }, Calls::Many, Vec::new()),
            [start],
            true,
        );
        assert!(!events.iter().any(|event| matches!(event, Text(_))), "{start:?} gave {events:?}");
    }
}
