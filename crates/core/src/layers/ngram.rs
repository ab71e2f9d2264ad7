//! Embeddings of the last few tokens, looked up by hash in a table that stays on disk.

use strata_kernels::check::Operation;
use strata_kernels::{Convolution, Device};

use super::conv1d::CausalConv1d;
use super::{Builder, ForwardContext, MatrixId, RmsNorm, TableId};
use crate::protocol::engine::Token;
use crate::store::Error;

const TABLE: &str = "per_layer_token_embd";

pub struct NGrams {
    hash: Hash,
    table: TableId,
    row_width: usize,
    key: MatrixId,
    value: MatrixId,
    key_norm: RmsNorm,
    query_norm: RmsNorm,
    conv_norm: RmsNorm,
    conv1d: CausalConv1d,
}

impl NGrams {
    /// `None` unless the current layer has them.
    pub fn new(builder: &mut Builder) -> Result<Option<Self>, Error> {
        let layers: Vec<usize> = builder.get("ple.layers")?.unwrap_or_default();
        if layers.len() > 1 {
            return Err(builder.invalid("ple.layers", layers, "a single layer for Strata to run it"));
        }
        if layers.first().copied() != builder.layer {
            return Ok(None);
        }
        let hash = Hash::new(builder)?;
        let hidden = builder.hidden;
        let streams = builder.size("hyper_connection.count")?;
        let row_width = builder.size("embedding_length_per_layer_input")?;
        let kernel = builder.size("ple.conv_kernel")?;
        let width = hash.heads.len() * row_width;
        let table = builder.outside_layer(|builder| {
            let padded_rows = builder.find(TABLE).map_or(0, |table| table.rows());
            builder.table(TABLE, hash.table_rows().max(padded_rows), row_width)
        })?;
        let key = builder.matrix("ple_key", streams * hidden, width)?;
        let value = builder.matrix("ple_value", hidden, width)?;
        let key_norm = builder.rms_norm("ple_norm_key", hidden, streams)?;
        let query_norm = builder.rms_norm("ple_norm_query", hidden, streams)?;
        let conv_norm = builder.rms_norm("ple_norm_conv", hidden, streams)?;
        let taps = builder.vector("ple_conv1d", &[streams * hidden, kernel])?;
        let convolution = Convolution { kernel, dilation: hash.multipliers.len(), silu: true };
        let conv1d = CausalConv1d::new(builder, taps, streams * hidden, convolution);
        builder.uses(Operation::HyperConnection { width: hidden });
        builder.scratch(width + 4 * streams * hidden);
        Ok(Some(Self { hash, table, row_width, key, value, key_norm, query_norm, conv_norm, conv1d }))
    }

    pub fn forward<D: Device>(&self, cx: &ForwardContext<D>, x: &mut D::Buffer) {
        let table = cx.table(self.table);
        let histories = &cx.tokens.histories;
        let embedded = cx.device.input(self.hash.heads.len() * self.row_width, &|row, values| {
            let rows = self.hash.rows(histories[row]);
            for &row in &rows {
                table.read_ahead(row);
            }
            for (&row, part) in rows.iter().zip(values.chunks_exact_mut(self.row_width)) {
                table.decode(row, part);
            }
        });
        let keys = cx.rms_norm(self.key_norm, &cx.linear(self.key, &embedded));
        let found = cx.device.match_streams(&keys, &cx.rms_norm(self.query_norm, x), &cx.linear(self.value, &embedded));
        drop(keys);
        let spread = self.conv1d.forward(cx, &cx.rms_norm(self.conv_norm, &found));
        cx.device.add(x, &found, 1.0);
        cx.device.add(x, &spread, 1.0);
    }
}

struct Hash {
    /// One for each token of the longest n-gram, the newest first.
    multipliers: Vec<u64>,
    /// Those for 2-grams, then those for 3-grams.
    heads: Vec<HashHead>,
    /// Stands in for tokens before the start of the text, or before the last of its own kind.
    boundary: Token,
}

/// A part of the table.
struct HashHead {
    first_row: u64,
    rows: u64,
}

impl Hash {
    fn new(builder: &Builder) -> Result<Self, Error> {
        let longest = builder.size_where("ple.ngram_size", "at least 2", |n| n >= 2)?;
        let heads = (longest - 1) * builder.size("ple.heads_per_ngram")?;
        let list = |key: &str, len: usize, min: u64| match builder.require::<Vec<u64>>(key)? {
            list if list.len() == len && list.iter().all(|&n| (min..1 << 63).contains(&n)) => Ok(list),
            list => Err(builder.invalid(key, list, &format!("{len} numbers from {min} up"))),
        };
        let offsets = list("ple.head_offsets", heads, 0)?;
        let sizes = list("ple.head_vocab_sizes", heads, 1)?;
        Ok(Self {
            multipliers: list("ple.layer_multipliers", longest, 0)?,
            heads: offsets.into_iter().zip(sizes).map(|(first_row, rows)| HashHead { first_row, rows }).collect(),
            boundary: builder.require("ple.eos_token_id")?,
        })
    }

    fn table_rows(&self) -> usize {
        self.heads.iter().map(|head| head.first_row.saturating_add(head.rows)).max().unwrap_or(1) as usize
    }

    /// The table's row for each head.
    fn rows(&self, history: &[Token]) -> Vec<usize> {
        let (&newest, earlier) = history.split_last().expect("a row has its own token");
        let mut earlier = earlier.iter().rev().copied().take_while(|&token| token != self.boundary).fuse();
        let heads_per_ngram = self.heads.len() / (self.multipliers.len() - 1);
        let mut hash = u64::from(newest).wrapping_mul(self.multipliers[0]);
        let mut rows = Vec::with_capacity(self.heads.len());
        for (&multiplier, heads) in self.multipliers[1..].iter().zip(self.heads.chunks_exact(heads_per_ngram)) {
            let token = earlier.next().unwrap_or(self.boundary);
            hash ^= u64::from(token).wrapping_mul(multiplier);
            for head in heads {
                rows.push(head.first_row as usize + hash.cast_signed().rem_euclid(head.rows.cast_signed()) as usize);
            }
        }
        rows
    }
}
