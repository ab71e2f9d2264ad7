//! How often each of a model's experts has been used, kept between runs so that the cache starts with the right ones.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

const VERSION: u32 = 1;
const MILLION: f32 = 1e6;

#[derive(Serialize, Deserialize)]
struct Scores {
    version: u32,
    /// By layer and expert: its uses in a million tokens.
    uses: Vec<Vec<u32>>,
}

pub struct ScoreFile(PathBuf);

impl ScoreFile {
    /// For the model whose files have these identities.
    pub fn new(folder: &Path, identities: &[String]) -> Self {
        Self(folder.join(format!("experts-{:.16x}.json", Sha256::digest(identities.join("\n")))))
    }

    /// Each expert's share of the tokens. Without a file, or with a damaged one, the cache starts cold.
    pub fn read(&self) -> Option<Vec<Vec<f32>>> {
        let bytes = fs::read(Some(&self.0).filter(|path| path.is_file())?).ok()?;
        let scores = serde_json::from_slice::<Scores>(&bytes).ok().filter(|scores| scores.version == VERSION)?;
        let shares = |layer: &Vec<u32>| layer.iter().map(|&uses| (uses as f32 / MILLION).min(1.0)).collect();
        Some(scores.uses.iter().map(shares).collect())
    }

    /// In the background, since no request should wait for a disk.
    pub fn write(&self, shares: &[Vec<f32>]) {
        let uses = shares.iter().map(|layer| layer.iter().map(|share| (share * MILLION) as u32).collect()).collect();
        let text = serde_json::to_vec(&Scores { version: VERSION, uses }).expect("numbers can be written");
        let path = self.0.clone();
        let _costs_only_time = std::thread::Builder::new().name("scores".into()).spawn(move || {
            let flags = (OFlags::NOFOLLOW | OFlags::NONBLOCK).bits() as i32;
            let mut options = OpenOptions::new();
            options.write(true).create(true).truncate(true).mode(0o600).custom_flags(flags).open(path)?.write_all(&text)
        });
    }
}
