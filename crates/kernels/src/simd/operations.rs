//! The traits that an instruction set implements, and the types that they work on.

use bytemuck::{Pod, Zeroable};

use crate::LANES;

/// Sixteen channels of one pixel.
pub type Block = [f32; LANES];

/// The 8-bit weights of 16 input channels and one block of outputs, as four quads for each output.
pub(crate) type QuadRun = [[i32; LANES]; 4];

/// The values that a layer's 8-bit weights have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum WeightRange {
    /// Signed ones from -64 to 64, as ONNX Runtime's quantizer makes with `reduce_range`. AVX2's
    /// product of bytes does not saturate on those.
    SevenBits,
    /// Any.
    EightBits,
}

impl WeightRange {
    /// The range of signed `bytes`.
    pub fn of_signed(bytes: &[u8]) -> Self {
        let largest = bytes.iter().fold(0, |largest, byte| byte.wrapping_add(64).max(largest));
        if largest <= 128 { Self::SevenBits } else { Self::EightBits }
    }
}

/// Two `i16` in one 32-bit lane: the operand of integer GEMM, which multiplies both at once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct I16Pair(pub(crate) i32);

// SAFETY: it is a transparent wrapper of an `i32`, and every value is valid.
unsafe impl Zeroable for I16Pair {}
// SAFETY: as above.
unsafe impl Pod for I16Pair {}

impl I16Pair {
    #[inline(always)]
    pub(crate) fn new(low: i16, high: i16) -> Self {
        Self(i32::from(low as u16) | i32::from(high) << 16)
    }

    #[inline(always)]
    pub(crate) fn low(self) -> i16 {
        self.0 as i16
    }

    #[inline(always)]
    pub(crate) fn high(self) -> i16 {
        (self.0 >> 16) as i16
    }
}

/// An operation written once for all instruction sets.
///
/// `run` and all that it calls in its loops must be `#[inline(always)]`: only code inlined into
/// [`Simd::run`] is compiled with the token's CPU features.
pub(crate) trait Kernel {
    fn run<S: Simd>(self, simd: S);
}

/// A token that [`Isa`](super::Isa) can detect and offer.
pub(super) trait InstructionSet: Simd {
    /// The name by which `CLOISTER_ISA` selects it.
    const NAME: &'static str;

    /// The token, if this CPU has every feature that its methods use.
    fn detect() -> Option<Self>;

    /// The token for all kernels but integer GEMM. Sets that differ only in their integer
    /// instructions return the same one, so that those kernels are compiled once.
    #[inline(always)]
    fn for_floats(self) -> impl Simd {
        self
    }

    /// A token whose [`Simd::mul_add`] rounds once, as results that are the same on every set
    /// require. A set without [`Simd::HAS_FMA`] must override this.
    #[inline(always)]
    fn with_fma(self) -> impl Simd {
        const { assert!(Self::HAS_FMA) };
        self.for_floats()
    }
}

/// Arithmetic on 16 `f32` lanes, in as many registers as that takes.
pub(crate) trait Simd: IntegerSimd {
    type Vector: Copy;

    /// The rows (at most 8) of the largest GEMM tile whose sums all fit in registers.
    const TILE_ROWS: usize;
    /// The weight panels (1, 2 or 4) of that tile.
    const TILE_PANELS: usize;
    /// Whether [`mul_add`](Self::mul_add) is a fused multiply-add, which rounds once.
    const HAS_FMA: bool;

    /// Runs `kernel` as a function of its own, with this token's CPU features.
    fn run(self, kernel: impl Kernel);

    fn splat(self, value: f32) -> Self::Vector;
    fn load(self, from: &Block) -> Self::Vector;
    fn store(self, value: Self::Vector, to: &mut Block);
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn div(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a * b + c`.
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// Gives `b` if either is NaN, as x86 does.
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Gives `b` if either is NaN, as x86 does.
    fn min(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// In each lane, `if sides[0] > sides[1] { choices[0] } else { choices[1] }`.
    fn if_greater(self, sides: [Self::Vector; 2], choices: [Self::Vector; 2]) -> Self::Vector;

    /// Adds the lanes, in any order.
    fn sum_of_lanes(self, value: Self::Vector) -> f32;
    /// The largest lane. If one is NaN, it may be any lane.
    fn max_of_lanes(self, value: Self::Vector) -> f32;

    /// Widens little-endian half-precision floats.
    fn load_f16(self, from: &[u8; 2 * LANES]) -> Self::Vector;
    /// Widens signed bytes.
    fn load_i8(self, from: &[u8; LANES]) -> Self::Vector;
    /// Converts each `i32`.
    fn to_floats(self, value: Self::Integers) -> Self::Vector;
    /// Takes the same bits as floats.
    fn as_floats(self, value: Self::Integers) -> Self::Vector;
    /// Takes the same bits as integers.
    fn as_integers(self, value: Self::Vector) -> Self::Integers;

    #[inline(always)]
    fn abs(self, value: Self::Vector) -> Self::Vector {
        self.as_floats(self.and(self.as_integers(value), self.splat_i32(i32::MAX)))
    }

    /// [`mul_add`](Self::mul_add) in a GEMM microkernel, where `a` is the same in every lane. The
    /// sets write it in assembly, because the compiler would otherwise reorder a tile until its sums
    /// spill out of registers.
    #[inline(always)]
    fn accumulate(self, a: f32, b: Self::Vector, c: Self::Vector) -> Self::Vector {
        self.mul_add(self.splat(a), b, c)
    }

    /// [`mul_add`](Self::mul_add) into the register of `a`. AVX2 writes it in assembly, because the
    /// compiler would otherwise undo the interleaving of [`Wide`](super::Wide).
    #[inline(always)]
    fn horner_step(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector {
        self.mul_add(a, b, c)
    }

    /// Stores the low 16 bits of each lane.
    #[inline(always)]
    fn store_low_bits(self, value: Self::Vector, to: &mut [u16; LANES]) {
        let mut block = [0.0; LANES];
        self.store(value, &mut block);
        *to = block.map(|lane| lane.to_bits() as u16);
    }
}

/// Arithmetic on 16 integer lanes, each of which holds an `i32`, an [`I16Pair`] or a *quad* of four
/// bytes. Sums wrap.
pub(crate) trait IntegerSimd: Copy {
    type Integers: Copy;

    /// Whether [`dot_quads`](Self::dot_quads) takes weights of eight bits as signed.
    const SIGNED_BYTES: bool;
    /// The weights for which [`accumulate_quads`](Self::accumulate_quads) is exact, if integer GEMM
    /// should use it. It takes those of seven bits as unsigned.
    const BYTE_DOT: Option<WeightRange> = None;

    fn splat_i32(self, value: i32) -> Self::Integers;
    fn load_i32(self, from: &[i32; LANES]) -> Self::Integers;
    fn store_i32(self, value: Self::Integers, to: &mut [i32; LANES]);
    fn add_i32(self, a: Self::Integers, b: Self::Integers) -> Self::Integers;
    /// `a.low * b.low + a.high * b.high + c` in each lane, like x86's `vpdpwssd`. The x86 sets
    /// write it in assembly, for the same reason as [`Simd::accumulate`].
    fn dot_pairs(self, a: Self::Integers, b: Self::Integers, c: Self::Integers) -> Self::Integers;

    fn load_bytes(self, from: &[u8; 4 * LANES]) -> Self::Integers;
    /// Widens little-endian `i16`.
    fn load_i16(self, from: &[u8; 2 * LANES]) -> Self::Integers;
    fn and(self, a: Self::Integers, b: Self::Integers) -> Self::Integers;
    fn xor(self, a: Self::Integers, b: Self::Integers) -> Self::Integers;
    /// Shifts each lane to the left, or to the right if `by` is negative. Zeros come in.
    fn shift(self, value: Self::Integers, by: i32) -> Self::Integers;
    /// Adds 16 exact products to each lane of `sums`: of its quads of `weights`, which are unsigned
    /// and have `BITS` bits, with the quads of `inputs`, which are from -127 to 127.
    fn dot_quads<const BITS: usize>(
        self,
        weights: &[Self::Integers; 4],
        inputs: &[i32; 4],
        sums: Self::Integers,
    ) -> Self::Integers;

    /// [`dot_pairs`](Self::dot_pairs) in a GEMM microkernel, where `a` is the same in every lane.
    #[inline(always)]
    fn accumulate_pairs(self, a: I16Pair, b: Self::Integers, c: Self::Integers) -> Self::Integers {
        self.dot_pairs(self.splat_i32(a.0), b, c)
    }

    /// [`dot_quads`](Self::dot_quads) for two rows of inputs, which Arm's `smmla` takes at once.
    #[inline(always)]
    fn dot_quads_of_two<const BITS: usize>(
        self,
        weights: &[Self::Integers; 4],
        inputs: [&[i32; 4]; 2],
        sums: [Self::Integers; 2],
    ) -> [Self::Integers; 2] {
        let first = self.dot_quads::<BITS>(weights, inputs[0], sums[0]);
        [first, self.dot_quads::<BITS>(weights, inputs[1], sums[1])]
    }

    /// Adds the products of a run of signed bytes in each row with a run of weights in each panel.
    ///
    /// The weights come from [`arrange_quads`](Self::arrange_quads). The sums are in an order of
    /// the set's own: see [`arrange_sums`](Self::arrange_sums).
    #[inline(always)]
    fn accumulate_quads<const ROWS: usize, const PANELS: usize>(
        self,
        inputs: [&[i32; 4]; ROWS],
        weights: [&QuadRun; PANELS],
        sums: &mut [[Self::Integers; PANELS]; ROWS],
    ) {
        for (panel, [a, b, c, d]) in weights.into_iter().enumerate() {
            let weights = [self.load_i32(a), self.load_i32(b), self.load_i32(c), self.load_i32(d)];
            for (sums, inputs) in sums.iter_mut().zip(inputs) {
                sums[panel] = self.dot_quads::<8>(&weights, inputs, sums[panel]);
            }
        }
    }

    /// Puts weights of [`dot_quads`](Self::dot_quads) in the order of `accumulate_quads`.
    #[inline(always)]
    fn arrange_quads(self, weights: [Self::Integers; 4]) -> [Self::Integers; 4] {
        weights
    }

    /// Puts sums in the order of `accumulate_quads`, or back in their own rows and lanes.
    #[inline(always)]
    fn arrange_sums<const ROWS: usize, const PANELS: usize>(
        self,
        _sums: &mut [[Self::Integers; PANELS]; ROWS],
    ) {
    }

    /// Adds `by` to each byte, and wraps. It is 0 or 128, unless the set takes seven bits.
    #[inline(always)]
    fn move_bytes(self, bytes: Self::Integers, by: u8) -> Self::Integers {
        self.xor(bytes, self.splat_i32(i32::from_le_bytes([by; 4])))
    }

    /// Interleaves four rows of bytes into quads.
    #[inline(always)]
    fn interleave_quads(self, [a, b, c, d]: &[[u8; LANES]; 4]) -> Self::Integers {
        let zeros = &[I16Pair(0); LANES];
        let odd = self.shift(self.widen_pairs([b, d], 0, zeros), 8);
        self.xor(self.widen_pairs([a, c], 0, zeros), odd)
    }

    #[inline(always)]
    fn mul_i32(self, a: Self::Integers, b: Self::Integers) -> Self::Integers {
        let [mut products, mut factors] = [[0; LANES]; 2];
        self.store_i32(a, &mut products);
        self.store_i32(b, &mut factors);
        for (product, factor) in products.iter_mut().zip(factors) {
            *product = product.wrapping_mul(factor);
        }
        self.load_i32(&products)
    }

    /// Stores the low byte of each lane.
    #[inline(always)]
    fn store_low_bytes(self, value: Self::Integers, to: &mut [u8; LANES]) {
        let mut lanes = [0; LANES];
        self.store_i32(value, &mut lanes);
        *to = lanes.map(|lane| lane as u8);
    }

    #[inline(always)]
    fn load_pairs(self, from: &[I16Pair; LANES]) -> Self::Integers {
        self.load_i32(bytemuck::cast_ref(from))
    }

    #[inline(always)]
    fn store_pairs(self, value: Self::Integers, to: &mut [I16Pair; LANES]) {
        self.store_i32(value, bytemuck::cast_mut(to));
    }

    /// Interleaves two rows of bytes into pairs. Each byte becomes `(byte ^ flip) - zero_point`.
    #[inline(always)]
    fn widen_pairs(
        self,
        rows: [&[u8; LANES]; 2],
        flip: u8,
        zero_points: &[I16Pair; LANES],
    ) -> Self::Integers {
        self.load_pairs(&std::array::from_fn(|lane| {
            let ([low, high], zero) =
                (rows.map(|row| i16::from(row[lane] ^ flip)), zero_points[lane]);
            I16Pair::new(low.wrapping_sub(zero.low()), high.wrapping_sub(zero.high()))
        }))
    }
}

/// How many results of x86's `vpmaddubsw` fit in one `i16`, for weights of `bits` bits.
#[cfg(target_arch = "x86_64")]
pub(super) const fn quads_in_i16(bits: usize) -> usize {
    match bits {
        ..=5 => 4,
        6 => 2,
        _ => 1,
    }
}
