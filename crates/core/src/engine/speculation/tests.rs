use std::ops::ControlFlow;
use std::path::PathBuf;

use serde_json::Value;

use super::*;
use crate::backend::{Outputs, Runner, start};
use crate::model;
use crate::protocol::engine::{Device, KvFormat};

fn pass(runner: &dyn Runner, input: SequenceInput, hidden: Option<&[f32]>) -> Outputs {
    let mut outputs = Outputs::default();
    assert!(runner.forward(&[input], hidden, &mut outputs, &mut || ControlFlow::Continue(())).unwrap().is_continue());
    outputs
}

#[test]
fn the_mtp_layer_gives_the_log_probabilities_of_transformers() {
    for family in ["qwen3_5_moe", "qwen4_exp"] {
        let folder = PathBuf::from(format!("{}/../../tests/fixtures/models/{family}", env!("CARGO_MANIFEST_DIR")));
        let reference: Value = serde_json::from_slice(&std::fs::read(folder.join("mtp.json")).unwrap()).unwrap();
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
            let pages = &[(); 2].map(|()| runner.blocks().allocate(BlockKind::Page).unwrap());
            let rows = tokens.len() - 1;
            let input =
                SequenceInput { pages, state: runner.blocks().allocate(BlockKind::State), ..SequenceInput::default() };
            let hidden =
                pass(runner, SequenceInput { tokens: &tokens[..rows], hidden_rows: rows, ..input }, None).hidden;
            let logits =
                pass(runner, SequenceInput { tokens: &tokens[1..], logit_rows: rows, ..input }, Some(&hidden)).logits;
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
