//! Tensors with their elements.

use std::fmt;

use crate::{DType, Scalar, checked_len};

const _: () = assert!(cfg!(target_endian = "little"), "tensors are cast from little-endian bytes");

/// A row-major tensor. Its `Debug` output leaves out the elements, which may be secret.
#[derive(Clone, PartialEq)]
pub struct Tensor {
    dtype: DType,
    shape: Vec<usize>,
    /// The elements, in 64-bit words so that they are aligned for every type.
    words: Vec<u64>,
}

/// A borrowed row-major tensor.
#[derive(Clone, Copy)]
pub struct View<'a> {
    /// The element type.
    pub dtype: DType,
    /// The length of each axis.
    pub shape: &'a [usize],
    /// The elements, little-endian.
    pub bytes: &'a [u8],
}

impl Tensor {
    /// Makes a tensor of zeros. Fails if the shape exceeds the limits.
    pub fn zeros(dtype: DType, shape: Vec<usize>) -> Result<Self, String> {
        let words = vec![0; (checked_len(&shape)? * dtype.size()).div_ceil(8)];
        Ok(Self { dtype, shape, words })
    }

    /// Copies little-endian `bytes`, which must fill the shape exactly.
    pub fn from_bytes(dtype: DType, shape: Vec<usize>, bytes: &[u8]) -> Result<Self, String> {
        let expected = checked_len(&shape)? * dtype.size();
        if bytes.len() != expected {
            let found = bytes.len();
            return Err(format!("{dtype} {shape:?} takes {expected} bytes, not {found}"));
        }
        let mut tensor = Self::zeros(dtype, shape)?;
        tensor.bytes_mut().copy_from_slice(bytes);
        Ok(tensor)
    }

    /// Takes over a buffer that was filled before the shape was known.
    pub fn from_words(dtype: DType, shape: Vec<usize>, words: Vec<u64>) -> Result<Self, String> {
        if (checked_len(&shape)? * dtype.size()).div_ceil(8) != words.len() {
            return Err(format!("the data does not fill the shape {shape:?}"));
        }
        Ok(Self { dtype, shape, words })
    }

    /// Casts each of `values` to `dtype`. There must be enough of them.
    pub fn from_values<T: Into<Scalar>>(
        dtype: DType,
        shape: Vec<usize>,
        values: impl IntoIterator<Item = T>,
    ) -> Result<Self, String> {
        let mut tensor = Self::zeros(dtype, shape)?;
        let (len, mut values) = (tensor.view().len(), values.into_iter());
        let bytes = tensor.bytes_mut();
        for index in 0..len {
            let value = values.next().ok_or_else(|| format!("{index} values cannot fill {len}"))?;
            dtype.write(bytes, index, value.into());
        }
        Ok(tensor)
    }

    /// Gives up the buffer, for reuse.
    pub fn into_words(self) -> Vec<u64> {
        self.words
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The elements, little-endian.
    pub fn bytes(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.words)[..self.byte_len()]
    }

    /// The elements, for writing.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        let len = self.byte_len();
        &mut bytemuck::cast_slice_mut(&mut self.words)[..len]
    }

    /// Borrows the whole tensor.
    pub fn view(&self) -> View<'_> {
        View { dtype: self.dtype, shape: &self.shape, bytes: self.bytes() }
    }

    fn byte_len(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.size()
    }
}

impl<'a> View<'a> {
    /// The number of elements.
    pub fn len(self) -> usize {
        self.shape.iter().product()
    }

    /// Whether an axis has length zero.
    pub fn is_empty(self) -> bool {
        self.len() == 0
    }

    /// The element at `index` in row-major order.
    #[inline(always)]
    pub fn get(self, index: usize) -> Scalar {
        self.dtype.read(self.bytes, index)
    }

    /// Iterates over the elements in row-major order.
    pub fn values(self) -> impl ExactSizeIterator<Item = Scalar> + 'a {
        (0..self.len()).map(move |index| self.get(index))
    }

    /// Copies the elements into an owned tensor.
    pub fn to_tensor(self) -> Tensor {
        Tensor::from_bytes(self.dtype, self.shape.to_vec(), self.bytes).expect("a view is whole")
    }

    /// Copies the elements into a tensor of `dtype`, converting as [`DType::write`] does.
    pub fn cast(self, dtype: DType) -> Tensor {
        Tensor::from_values(dtype, self.shape.to_vec(), self.values()).expect("a view is whole")
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {:?}", self.dtype, self.shape)
    }
}
