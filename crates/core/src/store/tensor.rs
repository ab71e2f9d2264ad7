//! Where a tensor's bytes are, and how to read them.

use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use strata_kernels::{Format, Matrix};

use super::derived::Derived;
use super::source::Source;
use super::{Error, FileRange};

#[derive(Clone)]
enum Origin {
    File(Arc<Source>),
    Computed(Arc<[u8]>),
    Derived(Arc<Derived>),
}

/// A run of whole rows.
#[derive(Clone)]
struct Extent {
    origin: Origin,
    range: Range<usize>,
}

/// How a checkpoint's values differ from their GGUF form.
#[derive(Clone)]
pub(crate) enum Edit {
    /// Each row is equal pieces, to be taken in this order.
    Columns(Vec<usize>),
    /// Only for the small tensors that are read with [`Tensor::floats`].
    Values(fn(f32) -> f32),
}

#[derive(Clone)]
pub struct Tensor {
    pub format: Format,
    /// Outermost first, so the last is the length of a row.
    pub shape: Vec<usize>,
    extents: Vec<Extent>,
    edit: Option<Edit>,
}

impl Tensor {
    /// Checks that the tensor lies inside its file.
    pub(super) fn stored(
        source: &Arc<Source>,
        name: &str,
        format: Format,
        shape: Vec<usize>,
        offset: u64,
    ) -> Result<Self, Error> {
        let (block_weights, block_bytes) = format.block();
        let weights = shape.iter().try_fold(1usize, |weights, &size| weights.checked_mul(size));
        let Some(weights) = weights.filter(|&n| n > 0 && shape.last().unwrap_or(&1).is_multiple_of(block_weights))
        else {
            return Err(source.corrupt(format!("tensor {name} has the shape {shape:?}, which {format} cannot have")));
        };
        let end = offset.saturating_add((weights / block_weights).saturating_mul(block_bytes) as u64);
        if end > source.len {
            let problem = format!("truncated: tensor {name} ends at byte {end}, but the file has {}", source.len);
            return Err(source.corrupt(problem));
        }
        let extent = Extent { origin: Origin::File(source.clone()), range: offset as usize..end as usize };
        Ok(Self { format, shape, extents: vec![extent], edit: None })
    }

    /// Stands in for a tensor that the model lacks. It cannot be read.
    pub(crate) fn absent(shape: &[usize]) -> Self {
        Self { format: Format::F32, shape: shape.into(), extents: Vec::new(), edit: None }
    }

    pub(crate) fn computed(values: &[f32]) -> Self {
        let extent =
            Extent { origin: Origin::Computed(bytemuck::cast_slice(values).into()), range: 0..4 * values.len() };
        Self { format: Format::F32, shape: vec![values.len()], extents: vec![extent], edit: None }
    }

    pub(super) fn of_derived(format: Format, shape: Vec<usize>, derived: Derived) -> Self {
        let extent = Extent { origin: Origin::Derived(derived.into()), range: 0..format.bytes(shape.iter().product()) };
        Self { format, shape, extents: vec![extent], edit: None }
    }

    /// The parts' rows, one part after the other. `None` unless there are some, all of one format and row length.
    pub(crate) fn join(parts: &[Self]) -> Option<Self> {
        let first = parts.first()?;
        parts.iter().all(|part| (part.format, part.cols()) == (first.format, first.cols())).then(|| Self {
            shape: vec![parts.iter().map(Self::rows).sum(), first.cols()],
            extents: parts.iter().flat_map(|part| part.extents.iter().cloned()).collect(),
            ..first.clone()
        })
    }

    pub(crate) fn edited(self, edit: Edit) -> Self {
        Self { edit: Some(edit), ..self }
    }

    /// `None` unless the shape has as many values.
    pub(crate) fn reshaped(self, shape: &[usize]) -> Option<Self> {
        (self.rows() * self.cols() == shape.iter().product::<usize>()).then(|| Self { shape: shape.into(), ..self })
    }

    /// Every second run of `rows` rows, starting with the first (0) or the second (1).
    pub(crate) fn alternate(&self, which: usize, rows: usize) -> Self {
        self.select((which * rows..self.rows()).step_by(2 * rows).map(|start| start..start + rows))
    }

    pub fn cols(&self) -> usize {
        self.shape.last().copied().unwrap_or(1)
    }

    pub fn rows(&self) -> usize {
        self.shape.iter().product::<usize>() / self.cols()
    }

    pub fn row_bytes(&self) -> usize {
        self.format.bytes(self.cols())
    }

    pub fn bytes(&self) -> usize {
        self.rows() * self.row_bytes()
    }

    /// What it would take more with its codebook looked up.
    pub(crate) fn widening_bytes(&self) -> usize {
        self.format.wide_bytes(self.rows() * self.cols()) - self.bytes()
    }

    /// A matrix of these rows, which must exist.
    pub(crate) fn select(&self, rows: impl IntoIterator<Item = Range<usize>>) -> Self {
        let extents: Vec<_> = rows.into_iter().flat_map(|rows| self.extents_of(rows)).collect();
        let bytes: usize = extents.iter().map(|extent| extent.range.len()).sum();
        let shape = vec![bytes / self.row_bytes(), self.cols()];
        Self { format: self.format, shape, extents, edit: self.edit.clone() }
    }

    fn extents_of(&self, rows: Range<usize>) -> impl Iterator<Item = Extent> {
        let wanted = rows.start * self.row_bytes()..rows.end * self.row_bytes();
        let mut passed = 0;
        self.extents.iter().filter_map(move |Extent { origin, range }| {
            let within = |at: usize| range.start + at.saturating_sub(passed).min(range.len());
            let part = within(wanted.start)..within(wanted.end);
            passed += range.len();
            (!part.is_empty()).then(|| Extent { origin: origin.clone(), range: part })
        })
    }

    pub(super) fn sources(&self) -> Vec<&Arc<Source>> {
        let mut sources = Vec::new();
        for extent in &self.extents {
            match &extent.origin {
                Origin::File(source) => sources.push(source),
                Origin::Derived(derived) => sources.extend(derived.sources()),
                Origin::Computed(_) => {}
            }
        }
        sources
    }

    pub(crate) fn is_from_fp8(&self) -> bool {
        self.extents.iter().any(|extent| matches!(&extent.origin, Origin::Derived(derived) if derived.is_fp8()))
    }

    /// Its bytes lie in files just as kernels read them.
    pub(crate) fn can_map(&self) -> bool {
        self.edit.is_none() && self.extents.iter().all(|extent| matches!(extent.origin, Origin::File(_)))
    }

    /// Fills `bytes` with whole rows.
    pub(crate) fn read(&self, first_row: usize, bytes: &mut [u8]) -> Result<(), Error> {
        let mut rest = &mut *bytes;
        for Extent { origin, range } in self.extents_of(first_row..first_row + rest.len() / self.row_bytes()) {
            let part = rest.split_off_mut(..range.len()).expect("the extents are those of these rows");
            match origin {
                Origin::File(from) => {
                    from.file.read_exact_at(part, range.start as u64).map_err(Error::io(&from.path))?
                }
                Origin::Computed(from) => part.copy_from_slice(&from[range]),
                Origin::Derived(from) => from.read(range.start, part)?,
            }
        }
        if let Some(Edit::Columns(order)) = &self.edit {
            for row in bytes.chunks_exact_mut(self.row_bytes()) {
                let stored = row.to_vec();
                let piece = row.len() / order.len();
                for (to, from) in row.chunks_exact_mut(piece).zip(order) {
                    to.copy_from_slice(&stored[from * piece..][..piece]);
                }
            }
        }
        Ok(())
    }

    pub(crate) fn floats(&self, rows: Range<usize>) -> Result<Vec<f32>, Error> {
        let mut bytes = vec![0; rows.len() * self.row_bytes()];
        let mut values = vec![0.0; rows.len() * self.cols()];
        self.read(rows.start, &mut bytes)?;
        self.format.decode(&bytes, &mut values);
        if let Some(Edit::Values(edit)) = self.edit {
            for value in values.iter_mut() {
                *value = edit(*value);
            }
        }
        Ok(values)
    }

    /// Lets the system forget its cached copy of the tensor's part of the file.
    pub(crate) fn uncache(&self) {
        for Extent { origin, range } in &self.extents {
            if let Origin::File(source) = origin {
                let len = std::num::NonZero::new(range.len() as u64);
                let _ = rustix::fs::fadvise(&source.file, range.start as u64, len, rustix::fs::Advice::DontNeed);
            }
        }
    }

    /// For rows that can be mapped as one matrix.
    pub(crate) fn file_range(&self) -> FileRange {
        let [Extent { origin: Origin::File(source), range }] = &self.extents[..] else {
            unreachable!("callers ask `can_map` first")
        };
        FileRange { source: source.clone(), range: range.clone() }
    }

    /// The rows where they lie on disk, as one matrix for each unbroken run.
    pub(crate) fn map(&self) -> Result<Vec<Matrix>, Error> {
        let map = |Extent { origin, range }: &Extent| match origin {
            Origin::File(source) if self.edit.is_none() => {
                let bytes = source.mapped()?.slice(range.clone());
                Ok(Matrix::new(self.format, range.len() / self.row_bytes(), self.cols(), bytes))
            }
            _ => unreachable!("callers ask `can_map` first"),
        };
        self.extents.iter().map(map).collect()
    }
}
