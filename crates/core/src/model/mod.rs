//! The architectures. Each file says which layers a model has; none holds arithmetic or device code.

mod llama;
mod mtp;
mod qwen3;
mod qwen3_5;
mod qwen4;
mod spec;

pub use spec::Spec;
pub(crate) use spec::{Inputs, Results};

use crate::backend::{Backend, Buffer};
use crate::layers::{Attention, DeltaNet, FeedForward, NGrams, Pass, Residual, Wiring};
use crate::store::Error;

const ARCHITECTURES: &[Architecture] =
    &[llama::LLAMA, llama::GRANITE_MOE, qwen3::DENSE, qwen3::MOE, qwen3_5::MOE, qwen4::EXP];

pub(crate) struct Architecture {
    /// GGUF's name for it, and transformers'.
    pub name: &'static str,
    pub model_type: &'static str,
    /// Its GGUFs reorder the rows of queries and keys, so that rope turns neighbouring elements.
    pub adjacent_rope: bool,
    layer: fn(&mut Wiring) -> Result<Layer, Error>,
    head: Head,
    mtp_head: Option<Head>,
}

/// Wires what comes between the last layer and the output matrix.
type Head = fn(&mut Wiring) -> Result<Residual, Error>;

impl Architecture {
    pub fn find(name: &str, name_of: impl Fn(&Self) -> &'static str) -> Result<&'static Self, Error> {
        ARCHITECTURES.iter().find(|known| name_of(known) == name).ok_or_else(|| {
            let known = ARCHITECTURES.iter().map(name_of).collect::<Vec<_>>().join(", ");
            Error::Unsupported(format!("the architecture {name:?} is not supported; Strata runs {known}"))
        })
    }
}

struct Layer {
    ngrams: Option<NGrams>,
    mixer: (Residual, Mixer),
    feed_forward: (Residual, FeedForward),
}

/// What lets a token see those before it.
enum Mixer {
    Attention(Attention),
    DeltaNet(DeltaNet),
}

impl Layer {
    /// The usual layer, with a norm before each of its two blocks.
    fn plain(w: &mut Wiring, mixer: Mixer, second_norm: &str) -> Result<Self, Error> {
        Ok(Self {
            ngrams: None,
            mixer: (Residual::plain(w, "attn_norm")?, mixer),
            feed_forward: (Residual::plain(w, second_norm)?, FeedForward::new(w)?),
        })
    }

    fn forward<B: Backend>(&self, pass: &Pass<B>, x: &mut Buffer<B>) {
        let Self { ngrams, mixer, feed_forward } = self;
        if let Some(ngrams) = ngrams {
            ngrams.forward(pass, x);
        }
        mixer.0.apply(pass, x, |x| match &mixer.1 {
            Mixer::Attention(attention) => attention.forward(pass, x),
            Mixer::DeltaNet(deltanet) => deltanet.forward(pass, x),
        });
        feed_forward.0.apply(pass, x, |x| feed_forward.1.forward(pass, x));
    }
}

fn final_norm(w: &mut Wiring) -> Result<Residual, Error> {
    Residual::plain(w, "output_norm")
}
