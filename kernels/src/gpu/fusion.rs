//! The latest launch, while more work can still join it. Each kernel costs a few microseconds, however little it does.
//!
//! Products that do not depend on each other share a launch, and the kernel that makes a buffer also takes one [`Step`]
//! on it. Every buffer still gets its values, so layers need not know.

use bytemuck::{Pod, Zeroable};

use super::Buffer;
use super::driver::{Address, KernelName, Limits};
use super::launch::{Arguments, Shape, Struct, arguments};
use super::matvec::{self, MAX_PRODUCTS};
use super::product::Product;
use super::step::{Step, StepKind};

/// As in routing.cuh.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct ExpertSum {
    pub y: Address,
    pub outputs: Address,
    pub from_host: Address,
    pub shared: Address,
    pub routed: Address,
    pub table: Address,
    pub step: Step,
    pub width: u32,
    pub top_k: u32,
}

/// The buffers of an operation. One that it changes in place is among the `writes`.
#[derive(Clone, Copy)]
pub(super) struct Access<'a> {
    pub reads: &'a [&'a Buffer],
    pub writes: &'a [&'a Buffer],
}

enum Work {
    Products(Vec<Product>),
    Sum { sum: ExpertSum, rows: usize },
}

pub(super) struct Fusion {
    work: Work,
    /// Held, so that no later buffer gets their memory.
    reads: Vec<Buffer>,
    writes: Vec<Buffer>,
}

impl Fusion {
    pub fn of_product(product: Product, access: Access) -> Self {
        Self::new(Work::Products(vec![product]), access)
    }

    pub fn of_sum(sum: ExpertSum, rows: usize, access: Access) -> Self {
        Self::new(Work::Sum { sum, rows }, access)
    }

    fn new(work: Work, access: Access) -> Self {
        let mut fusion = Self { work, reads: Vec::new(), writes: Vec::new() };
        fusion.hold(access);
        fusion
    }

    /// False if it must wait for this launch.
    pub fn add_product(&mut self, product: Product, access: Access) -> bool {
        let is_independent = self.is_independent(access);
        match &mut self.work {
            Work::Products(products) if is_independent && products.len() < MAX_PRODUCTS => products.push(product),
            _ => return false,
        }
        self.hold(access);
        true
    }

    /// `access` leaves out `y`. False if the step needs a launch of its own.
    pub fn add_step(&mut self, y: &Buffer, step: Step, access: Access, limits: &Limits) -> bool {
        if !self.is_independent(access) {
            return false;
        }
        let reads_other_rows = step.is(StepKind::Convolve);
        let reads_other_columns = step.is(StepKind::Mix);
        let place = match &mut self.work {
            Work::Products(products) => products
                .iter_mut()
                .find(|product| product.y == y.address && product.rows as usize == y.width && product.table == 0)
                .filter(|product| !reads_other_rows || matvec::tile(product, limits) == y.rows)
                .map(|product| &mut product.step),
            Work::Sum { sum, rows } => {
                let fits = sum.y == y.address && *rows == y.rows && !reads_other_rows && !reads_other_columns;
                fits.then_some(&mut sum.step)
            }
        };
        match place {
            Some(place) if *place == Step::default() => *place = step,
            _ => return false,
        }
        self.hold(access);
        true
    }

    pub fn into_launch(self, limits: &Limits) -> (KernelName, Shape, Arguments) {
        match self.work {
            Work::Products(products) => {
                let (shape, arguments) = matvec::launch(&products, limits);
                (("matvec", "matvec"), shape, arguments)
            }
            Work::Sum { sum, rows } => {
                (("routing", "sum_experts"), Shape::columns(rows, sum.width as usize), arguments![Struct(&sum)])
            }
        }
    }

    fn is_independent(&self, access: Access) -> bool {
        let meets = |held: &[Buffer], others: &[&Buffer]| {
            others.iter().any(|other| held.iter().any(|held| held.address == other.address))
        };
        !meets(&self.writes, access.reads) && !meets(&self.writes, access.writes) && !meets(&self.reads, access.writes)
    }

    fn hold(&mut self, access: Access) {
        self.reads.extend(access.reads.iter().copied().cloned());
        self.writes.extend(access.writes.iter().copied().cloned());
    }
}
