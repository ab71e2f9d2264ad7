use std::cell::RefCell;
use std::ops::ControlFlow;
use std::rc::Rc;

use strata_kernels::cpu::{Cpu, Pool};
use strata_kernels::{BlockKind, Isa};

use super::block_map::BlockMap;
use super::cpu_stage::CpuStage;
use super::load::Loader;
use super::plan::HostPlan;
use super::runner::ModelRunner;
use super::stage::{Layers, Stage};
use super::*;
use crate::experts::ExpertStore;
use crate::model::{self, Model};
use crate::protocol::engine::{EngineConfig, Speculation, Token};
use crate::store::Sources;

/// The tiny Flash-Next, with a new stage at each of these layers.
fn runner(cuts: &[usize]) -> ModelRunner {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/models/qwen4_exp");
    let config = EngineConfig { speculation: Speculation::Mtp, ..EngineConfig::new(path) };
    let model = Rc::new(Model::for_engine(&model::open(&config.model).unwrap(), &config).unwrap());
    let sizes = Sizes::of(&model, 1);
    let plan = HostPlan::new(&sizes, false, &config, 1 << 30);
    let cpu = Cpu::new(Isa::available()[0], Pool::new(1).unwrap(), model.layout, 0);
    let mut progress = |_: &str, _, _| ();
    let mut loader = Loader::new(cpu.pool(), &plan, &sizes, &mut progress);
    let experts = Rc::new(RefCell::new(ExpertStore::new(loader.experts(&model).unwrap())));
    let mut stages: Vec<Box<dyn Stage>> = Vec::new();
    for ends in [&[0], cuts, &[model.layers.len()]].concat().windows(2) {
        let device = cpu.sibling(model.layout, 1 << 30);
        let weights = loader.dense(&model, &device).unwrap();
        let layers =
            Layers { model: model.clone(), range: ends[0]..ends[1], experts: experts.clone(), weights, device };
        // So that the stages give one block different numbers.
        for _ in 0..stages.len() {
            layers.allocate(BlockKind::Page).unwrap();
        }
        stages.push(Box::new(CpuStage { layers, chunk_tokens: 512 }));
    }
    ModelRunner { model, mapped: Sources::of([]), encoder: None, experts, blocks: BlockMap::new(stages) }
}

/// Of a prompt, of a token after it on a copy of its state, and of a draft.
fn logits(runner: &ModelRunner) -> Vec<Vec<f32>> {
    let forward = |sequence: SequenceInput, mtp_hidden: Option<&[f32]>| {
        let mut outputs = Outputs::default();
        let ended = runner.forward(&[sequence], mtp_hidden, &mut outputs, &mut || ControlFlow::Continue(()));
        assert!(ended.unwrap().is_continue());
        outputs
    };
    let allocate = |kind| runner.blocks().allocate(kind).unwrap();
    runner.blocks().free(allocate(BlockKind::Page));
    let tokens: Vec<Token> = (0..50).map(|position| position * 7 % 300).collect();
    let pages = &[allocate(BlockKind::Page), allocate(BlockKind::Page)];
    let state = allocate(BlockKind::State);
    let copy = allocate(BlockKind::State);
    let sequence = SequenceInput { pages, state: Some(state), logit_rows: 1, ..SequenceInput::default() };

    let prompt = forward(SequenceInput { tokens: &tokens[..49], hidden_rows: 49, ..sequence }, None);
    runner.blocks().copy(state, copy);
    let next = forward(SequenceInput { tokens: &tokens, computed: 49, state: Some(copy), ..sequence }, None);
    let draft = forward(SequenceInput { tokens: &tokens[1..], ..sequence }, Some(&prompt.hidden));
    vec![prompt.logits, next.logits, draft.logits]
}

#[test]
fn a_model_cut_into_stages_gives_the_same_logits() {
    let whole = runner(&[]);
    let cut = runner(&[1, 3]);
    assert_eq!(logits(&cut), logits(&whole));
    assert_eq!(cut.expert_use(), whole.expert_use());
}
