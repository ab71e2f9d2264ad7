//! What images change for the text model: some tokens' embeddings, and every later token's position.

use std::sync::Arc;

use crate::protocol::engine::Image;

/// One row of a pass.
#[derive(Clone)]
pub struct ImageInput<'a> {
    /// Those of the row's sequence.
    pub images: &'a [Image],
    /// For an image's token: the embeddings of its view, and which of them is its own.
    pub embedding: Option<(Arc<[f32]>, usize)>,
}

impl ImageInput<'_> {
    /// False for a token of text.
    pub fn embed(&self, values: &mut [f32]) -> bool {
        let Some((view, token)) = &self.embedding else { return false };
        values.copy_from_slice(&view[token * values.len()..][..values.len()]);
        true
    }

    /// Time, row and column of the sequence's token at `index`. A view takes as many positions as its longer side.
    pub fn position(&self, index: usize) -> [usize; 3] {
        let mut saved = 0;
        for image in self.images {
            let [columns, rows] = image.grid;
            for view in image.views().take_while(|view| view.start <= index) {
                if view.contains(&index) {
                    let within = index - view.start;
                    return [0, within / columns, within % columns].map(|offset| view.start - saved + offset);
                }
                saved += columns * rows - columns.max(rows);
            }
        }
        [index - saved; 3]
    }
}
