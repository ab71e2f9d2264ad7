use std::ops::ControlFlow;
use std::path::PathBuf;

use serde_json::Value;
use strata_kernels::BlockKind;

use super::*;
use crate::backend::{Outputs, Runner, SequenceInput, start};
use crate::model;
use crate::protocol::engine::{Device, Job, KvFormat};

fn pass(runner: &dyn Runner, input: SequenceInput, hidden: Option<&[f32]>) -> Outputs {
    let mut outputs = Outputs::default();
    assert!(runner.forward(&[input], hidden, &mut outputs, &mut || ControlFlow::Continue(())).unwrap().is_continue());
    outputs
}

fn reference(family: &str) -> (PathBuf, Value) {
    let folder = PathBuf::from(format!("{}/../../tests/fixtures/models/{family}", env!("CARGO_MANIFEST_DIR")));
    let reference = serde_json::from_slice(&std::fs::read(folder.join("mtp.json")).unwrap()).unwrap();
    (folder, reference)
}

#[test]
fn the_mtp_layer_drafts_what_transformers_does_whatever_it_drafted_before() {
    for family in ["qwen3_next", "qwen3_5", "qwen3_5_moe", "qwen4_exp"] {
        let (folder, reference) = reference(family);
        let tokens: Vec<Token> = serde_json::from_value(reference["tokens"].clone()).unwrap();
        let expected: Vec<Token> = serde_json::from_value(reference["drafts"].clone()).unwrap();
        let config = EngineConfig {
            device: Device::Cpu,
            kv: KvFormat::F32,
            speculation: Speculation::Mtp,
            ..EngineConfig::new(&folder)
        };
        let started = start(&model::open(&folder).unwrap(), &config, &mut |_, _, _| ()).unwrap();
        let runner = &*started.runner;
        let pool = Rc::new(BlockPool { runner: started.runner.clone(), used_bytes: 0.into() });
        let mut cache = PrefixCache::new(pool.clone(), started.cache_budget, started.fingerprint, None);
        let pages = &[(); 2].map(|()| runner.blocks().allocate(BlockKind::Page).unwrap());
        let mut sequence = Sequence::new(0, Job::default(), None);
        sequence.blocks.state = pool.allocate(BlockKind::State);
        let mut mtp = Mtp::default();
        let mut drafts = Vec::new();
        for len in [9, 14, 15, tokens.len()] {
            let computed = sequence.tokens.len().saturating_sub(1);
            let state = sequence.blocks.state_id();
            let input =
                SequenceInput { tokens: &tokens[..len - 1], computed, pages, state, ..SequenceInput::default() };
            let hidden = pass(runner, SequenceInput { hidden_rows: len - 1 - computed, ..input }, None).hidden;
            mtp.record(computed, &hidden, runner.mtp_width().unwrap());
            sequence.tokens = tokens[..len].into();
            assert!(mtp.is_ready(&sequence.tokens) && mtp.reserve(expected.len(), &mut cache));
            drafts = mtp.draft(runner, &sequence, expected.len()).unwrap();
        }
        assert_eq!(drafts, expected, "{family}");
    }
}

#[test]
fn the_mtp_layer_gives_the_log_probabilities_of_transformers() {
    for family in ["qwen3_next", "qwen3_5", "qwen3_5_moe", "qwen4_exp"] {
        let (folder, reference) = reference(family);
        let tokens: Vec<Token> = serde_json::from_value(reference["tokens"].clone()).unwrap();
        let expected: Vec<Vec<(usize, f32)>> = serde_json::from_value(reference["top"].clone()).unwrap();
        let gguf = folder.join("model.gguf");
        let safetensors = folder.join("model.safetensors");
        for (path, mtp_file) in [(&folder, None), (&gguf, None), (&gguf, Some(&safetensors)), (&folder, Some(&gguf))] {
            let device = Device::Cpu;
            let kv = KvFormat::F32;
            let speculation = Speculation::Mtp;
            let mtp_file = mtp_file.cloned();
            let config = EngineConfig { device, kv, speculation, mtp_file, ..EngineConfig::new(path) };
            let runner = &*start(&model::open(path).unwrap(), &config, &mut |_, _, _| ()).unwrap().runner;
            let [pages, mtp_pages] = &[BlockKind::Page, BlockKind::MtpPage]
                .map(|kind| [(); 2].map(|()| runner.blocks().allocate(kind).unwrap()));
            let rows = tokens.len() - 1;
            let input =
                SequenceInput { pages, state: runner.blocks().allocate(BlockKind::State), ..SequenceInput::default() };
            let hidden =
                pass(runner, SequenceInput { tokens: &tokens[..rows], hidden_rows: rows, ..input }, None).hidden;
            let logits = pass(
                runner,
                SequenceInput { tokens: &tokens[1..], pages: mtp_pages, logit_rows: rows, ..input },
                Some(&hidden),
            )
            .logits;
            assert_eq!(logits.len(), expected.len() * runner.vocab_size());
            for (logits, top) in logits.chunks(runner.vocab_size()).zip(&expected) {
                let total = logits.iter().map(|logit| logit.exp()).sum::<f32>().ln();
                assert!(
                    top.iter().all(|&(token, logprob)| (logits[token] - total - logprob).abs() < 2e-3),
                    "{config:?}"
                );
            }
        }
    }
}
