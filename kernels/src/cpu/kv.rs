//! One head of one page: keys as `[dim][token]`, so that a vector holds one score for each of several tokens, then
//! values as `[token][dim]`, then for int8 the keys' scales and the values'.

use std::ops::Range;

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::rows::View;
use super::{Cpu, Rows};
use crate::cache::{KvCache, PAGE_BLOCKS};
use crate::simd::Element;
use crate::{INDEX_BLOCK, KvType, PAGE_TOKENS};

pub(super) trait KvElement: Element {
    const SCALED: bool = false;
    /// Returns the scale by which the stored values must be multiplied.
    fn encode(values: &[f32], stored: &mut [Self]) -> f32;
}

impl KvElement for f32 {
    fn encode(values: &[f32], stored: &mut [Self]) -> f32 {
        stored.copy_from_slice(values);
        1.0
    }
}

impl KvElement for f16 {
    fn encode(values: &[f32], stored: &mut [Self]) -> f32 {
        stored.convert_from_f32_slice(values);
        for value in stored {
            if value.is_infinite() {
                *value = f16::MAX.copysign(*value);
            }
        }
        1.0
    }
}

impl KvElement for i8 {
    const SCALED: bool = true;

    fn encode(values: &[f32], stored: &mut [Self]) -> f32 {
        let scale = f32::from_bits(values.iter().map(|value| value.abs().to_bits()).fold(0, u32::max)) / 127.0;
        let inverse = if scale > f32::MIN_POSITIVE { scale.recip() } else { 0.0 };
        for (code, value) in stored.iter_mut().zip(values) {
            *code = (value * inverse + super::math::ROUNDER).to_bits() as i8;
        }
        scale
    }
}

#[derive(Clone, Copy)]
pub(super) struct Head<'a, E> {
    pub keys: &'a [E],
    pub values: &'a [E],
    /// Empty unless the type is scaled.
    pub scales: &'a [[f32; PAGE_TOKENS]],
}

impl<'a, E: KvElement> Head<'a, E> {
    #[inline(always)]
    pub fn new(bytes: &'a [u8], dim: usize) -> Self {
        let (elements, scales) = bytes.split_at(2 * PAGE_TOKENS * dim * size_of::<E>());
        let (keys, values) = bytemuck::cast_slice(elements).split_at(PAGE_TOKENS * dim);
        Self { keys, values, scales: bytemuck::cast_slice(scales) }
    }

    /// Copies the tokens of one index block into another head's bytes.
    pub fn copy_block(&self, block: usize, to: &mut [u8], to_block: usize) {
        let (elements, scales) = to.split_at_mut(2 * size_of_val(self.keys));
        let (keys, values) = bytemuck::cast_slice_mut::<_, E>(elements).split_at_mut(self.keys.len());
        copy_columns(self.keys, block, keys, to_block);
        copy_columns::<f32>(self.scales.as_flattened(), block, bytemuck::cast_slice_mut(scales), to_block);
        let len = values.len() / PAGE_BLOCKS;
        values[to_block * len..][..len].copy_from_slice(&self.values[block * len..][..len]);
    }
}

/// In rows that have an element for each token of a page.
fn copy_columns<T: Copy>(from: &[T], block: usize, to: &mut [T], to_block: usize) {
    let from = from.as_chunks::<INDEX_BLOCK>().0.as_chunks::<PAGE_BLOCKS>().0;
    let to = to.as_chunks_mut::<INDEX_BLOCK>().0.as_chunks_mut::<PAGE_BLOCKS>().0;
    for (from, to) in from.iter().zip(to) {
        to[to_block] = from[block];
    }
}

impl Cpu {
    pub(super) fn store_kv(&self, cache: KvCache, keys: &Rows, values: &Rows, rows: Range<usize>) {
        match cache.kv_type {
            KvType::F32 => self.store_as::<f32>(cache, keys.view(), values.view(), rows),
            KvType::F16 => self.store_as::<f16>(cache, keys.view(), values.view(), rows),
            KvType::Int8 => self.store_as::<i8>(cache, keys.view(), values.view(), rows),
        }
    }

    fn store_as<E: KvElement>(&self, cache: KvCache, keys: View, values: View, rows: Range<usize>) {
        let batch = self.batch.borrow();
        let mut blocks = self.blocks.borrow_mut();
        let mut scratch = vec![E::zeroed(); cache.dim];
        for row in rows {
            let run = batch.run_of(row);
            let position = run.position_of(row);
            for head in 0..cache.heads {
                let (block, place) = cache.place(&batch, run, position / PAGE_TOKENS, head);
                let bytes = &mut blocks.get_mut(block)[place];
                let part = head * cache.dim..(head + 1) * cache.dim;
                let key = &keys.row(row)[part.clone()];
                store_token(bytes, position % PAGE_TOKENS, key, &values.row(row)[part], &mut scratch);
            }
        }
    }
}

fn store_token<E: KvElement>(head: &mut [u8], token: usize, key: &[f32], value: &[f32], scratch: &mut [E]) {
    let dim = key.len();
    let (elements, scales) = head.split_at_mut(2 * PAGE_TOKENS * dim * size_of::<E>());
    let (keys, values) = bytemuck::cast_slice_mut::<_, E>(elements).split_at_mut(PAGE_TOKENS * dim);
    let key_scale = E::encode(key, scratch);
    let value_scale = E::encode(value, &mut values[token * dim..][..dim]);
    for (tokens, &element) in keys.as_chunks_mut::<PAGE_TOKENS>().0.iter_mut().zip(&*scratch) {
        tokens[token] = element;
    }
    if let [key_scales, value_scales] = bytemuck::cast_slice_mut::<_, [f32; PAGE_TOKENS]>(scales) {
        key_scales[token] = key_scale;
        value_scales[token] = value_scale;
    }
}
