//! Each target feeds any bytes to one parser, and panics if that breaks a promise.

mod output;
mod schema;

use std::io::Write;

use strata_core::chat::ChatModel;
use strata_core::engine::Sizes;
use strata_core::model::{self, Model};
use strata_core::protocol::engine::{FromEngine, ToEngine};
use strata_core::protocol::frame;

type Target = (&'static str, fn(&[u8]));

pub const TARGETS: [Target; 4] =
    [("gguf", gguf), ("frames", frames), ("output", output::read), ("schema", schema::read)];

/// The input is the file's header. Zeros stand for its weights.
const GGUF_BYTES: u64 = 4 << 20;

/// All that the daemon does with a model file.
fn gguf(input: &[u8]) {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(input).unwrap();
    file.as_file().set_len(GGUF_BYTES).unwrap();
    let Ok(header) = model::open(file.path()) else { return };
    if let Ok(model) = Model::read(&header) {
        Sizes::of(&model, 4).required(4096);
    }
    if let Ok(model) = ChatModel::load(&header, None) {
        let _either_way = model.raw_prompt("It's 12 o'clock, 🦩<|im_end|>", 4096);
    }
}

/// Both ends of the engine's socket. The input is read as a stream, and as the body of one frame.
fn frames(input: &[u8]) {
    let framed = [&(input.len() as u32).to_le_bytes(), input].concat();
    for bytes in [input, &framed] {
        let mut stream = bytes;
        while let Ok(Some(message)) = frame::read::<ToEngine>(&mut stream) {
            frame::write(&mut Vec::new(), &message).unwrap();
        }
        let mut stream = bytes;
        while let Ok(Some(message)) = frame::read::<FromEngine>(&mut stream) {
            frame::write(&mut Vec::new(), &message).unwrap();
        }
    }
}

#[test]
fn the_seeds_and_past_findings_pass() {
    for (name, target) in TARGETS {
        let cases = std::fs::read_dir(format!("{}/cases/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap();
        for case in cases.map(|case| case.unwrap().path()) {
            println!("{}", case.display());
            target(&std::fs::read(case).unwrap());
        }
    }
}
