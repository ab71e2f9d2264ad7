//! What a model makes of its last hidden states: logits, an embedding or a score.

use strata_kernels::{Device, Function};

use crate::layers::{Builder, ForwardContext, Linear, MatrixId};
use crate::store::Error;

/// The values of `pooling_type`.
pub(super) const MEAN: u32 = 1;
pub(super) const FIRST: u32 = 2;
pub(super) const LAST: u32 = 3;
pub(super) const RANK: u32 = 4;

/// Which of a text's rows stand for all of it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pooling {
    Mean,
    First,
    Last,
}

#[derive(Clone, Copy)]
pub(super) enum Output {
    Logits {
        matrix: MatrixId,
        /// The matrix is the embedding table again.
        is_tied: bool,
    },
    States(Pooling),
    /// From the first token's state.
    Score {
        pooler: Linear,
        classifier: Linear,
    },
}

impl Output {
    pub fn of_decoder(builder: &mut Builder, vocab_size: usize) -> Result<Self, Error> {
        let hidden = builder.hidden;
        let has_own = builder.find("output").is_some();
        if builder.get("pooling_type")? == Some(LAST) {
            if has_own {
                builder.tensor("output", &[vocab_size, hidden])?;
            }
            return Ok(Self::States(Pooling::Last));
        }
        let is_tied = !has_own && builder.find("token_embd").is_some();
        let matrix = builder.matrix(if is_tied { "token_embd" } else { "output" }, vocab_size, hidden)?;
        Ok(Self::Logits { matrix, is_tied })
    }

    pub fn of_encoder(builder: &mut Builder) -> Result<Self, Error> {
        builder.ignore(&["classifier.output_labels"]);
        let pooling = builder.get("pooling_type")?.unwrap_or(MEAN);
        match (builder.find("cls.output"), pooling) {
            (Some(classifier), _) => Self::score(builder, classifier.rows()),
            (None, MEAN) => Ok(Self::States(Pooling::Mean)),
            (None, FIRST) => Ok(Self::States(Pooling::First)),
            (None, LAST) => Ok(Self::States(Pooling::Last)),
            (None, _) => {
                Err(builder.invalid("pooling_type", pooling, "1, 2 or 3: the mean, or the first or last token"))
            }
        }
    }

    fn score(builder: &mut Builder, labels: usize) -> Result<Self, Error> {
        if labels > 1 {
            let problem = format!("the model sorts text into {labels} classes");
            return Err(Error::Unsupported(format!("{problem}; Strata runs only rerankers, which give one score")));
        }
        if builder.find("cls").is_none() {
            let problem =
                "this reranker lacks its pooler, which llama.cpp's converter drops, so its scores would be wrong";
            return Err(Error::Unsupported(format!("{problem}; use the original folder, or `strata convert` it")));
        }
        let hidden = builder.hidden;
        let pooler = Linear::new(builder, "cls", hidden, hidden)?;
        Ok(Self::Score { pooler, classifier: Linear::new(builder, "cls.output", 1, hidden)? })
    }

    pub fn forward<D: Device>(self, cx: &ForwardContext<D>, x: D::Buffer) -> D::Buffer {
        match self {
            Self::Logits { matrix, .. } => cx.linear(matrix, &x),
            Self::States(_) => x,
            Self::Score { pooler, classifier } => {
                let mut pooled = cx.affine(pooler, &x, None);
                // That is tanh.
                cx.device.apply(&mut pooled, Function::SoftCap(1.0));
                cx.affine(classifier, &pooled, None)
            }
        }
    }
}
