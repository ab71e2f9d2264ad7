//! Implements the vector traits with an architecture's intrinsics.

/// Methods whose bodies are intrinsics.
macro_rules! intrinsics {
    ($($(#[$unsafe:ident])? fn $name:ident $([$($generic:tt)*])? ($($argument:tt)*) -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        $($unsafe)? fn $name $(<$($generic)*>)? ($($argument)*) -> $result {
            // SAFETY: `self` proves that the CPU has the instructions. Pointers are checked in the body, or are the
            // caller's promise.
            unsafe { $body }
        }
    )*};
}

macro_rules! operators {
    ($([$($generic:tt)*] $type:ty: $trait:ident::$method:ident($a:ident, $b:ident: $right:ty) $result:expr;)*) => {$(
        impl<$($generic)*> $trait<$right> for $type {
            type Output = Self;
            intrinsics! {
                fn $method(self, $b: $right) -> Self {
                    let $a = self.0;
                    Self($result)
                }
            }
        }
    )*};
}

pub(super) use {intrinsics, operators};
