//! Sizes that do not depend on values. TLS hides what a message says, but not how long it is.

use axum::http::{HeaderMap, HeaderValue, StatusCode, Version};
use cloister_graph::DType;
use cloister_net::connection::keep_literal;

const HEADER: &str = "cloister-padding";
/// A head is padded to a multiple of this. HPACK writes the length of a shorter value in one byte.
const HEAD_STEP: usize = 127;
/// The body of a refusal is padded to a multiple of this, and no answer is shorter than this.
pub const BODY_STEP: usize = 256;
/// The most bytes that the reason takes when a run refuses its values. It must fit in the padding
/// of the answer that it replaces.
const REASON_BYTES: usize = 120;
/// The characters that HPACK's Huffman code writes in 5, 6, 7 and 8 bits (RFC 7541, appendix B).
const CODES: [&[u8]; 4] =
    [b"012aceiost", b" %-./3456789=A_bdfghlmnpru", b":BCDEFGHIJKLMNOPQRSTUVWYjkqvwxyz", b"&*,;XZ"];
/// Other characters that are common in reasons, with their sizes in bits.
const LONG_CODES: [(&[u8], usize); 2] = [(b"!\"()?", 10), (b"'+|", 11)];

/// The most characters that an element takes in JSON.
pub fn json_width(dtype: DType) -> usize {
    match dtype {
        DType::Bool => "false".len(),
        DType::Float64 => "-2.2250738585072014e-308".len(),
        _ if dtype.is_float() => "-0.0000123456789".len(),
        _ => dtype.range().map(|end| end.whole().to_string().len()).into_iter().fold(0, usize::max),
    }
}

/// Adds a padding header, so that heads with the same header names are equally long on the wire as
/// long as their values take at most 127 bytes. `status` is `None` for trailers.
pub fn pad_head(headers: &mut HeaderMap, status: Option<StatusCode>, version: Version) {
    let values = headers.values().map(HeaderValue::as_bytes);
    let len: usize = match version {
        Version::HTTP_2 => values.map(huffman_len).sum(),
        _ => {
            let reason = status.and_then(|status| status.canonical_reason()).unwrap_or_default();
            values.map(<[u8]>::len).sum::<usize>() + reason.len()
        }
    };
    // An X takes one byte in either version.
    let padding = "X".repeat(len.next_multiple_of(HEAD_STEP) - len);
    headers.insert(HEADER, padding.try_into().expect("it is ASCII"));
    keep_literal(headers);
}

/// Whether [`pad_head`] knows how many bits `byte` takes in HPACK.
pub(super) fn is_measurable(byte: u8) -> bool {
    huffman_bits(byte).is_some()
}

/// Cuts the start off `reason` until it fits in an answer's padding. `encoded_len` gives the size
/// of a text on the wire.
pub fn shortened(reason: &str, encoded_len: impl Fn(&str) -> usize) -> String {
    let ends = reason.char_indices().rev().take(2 * REASON_BYTES).map(|(start, _)| match start {
        0 => reason.to_owned(),
        _ => format!("...{}", &reason[start..]),
    });
    ends.filter(|end| encoded_len(end) <= REASON_BYTES).last().unwrap_or_default()
}

/// The size of a header's value in HTTP/2, after HPACK's Huffman coding.
pub fn huffman_len(value: &[u8]) -> usize {
    value.iter().map(|&byte| huffman_bits(byte).unwrap_or(16)).sum::<usize>().div_ceil(8)
}

fn huffman_bits(byte: u8) -> Option<usize> {
    let mut codes = CODES.into_iter().zip(5..).chain(LONG_CODES);
    codes.find_map(|(bytes, bits)| bytes.contains(&byte).then_some(bits))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_widths_are_those_of_the_longest_numbers() {
        let mut bits = 1_u64;
        let random = std::iter::repeat_with(|| {
            bits = bits.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            bits
        });
        let lens = random.take(200_000).map(|bits| {
            let single = serde_json::to_string(&f32::from_bits((bits >> 32) as u32));
            let double = serde_json::to_string(&f64::from_bits(bits ^ bits >> 32));
            [single, double].map(|text| text.unwrap().len())
        });
        let longest = lens.fold([0; 2], |[a, b], [c, d]| [a.max(c), b.max(d)]);
        assert_eq!(longest, [DType::Float32, DType::Float64].map(json_width));
        assert_eq!([DType::Uint8, DType::Int8, DType::Int64].map(json_width), [3, 4, 20]);
    }

    #[test]
    fn values_are_measured_as_in_the_examples_of_hpack() {
        let examples = [
            ("www.example.com", 12),
            ("Mon, 21 Oct 2013 20:13:21 GMT", 22),
            ("foo=ASDJKHQKBZXOQWEOPIUAXQWEOIU; max-age=3600; version=1", 45),
        ];
        examples.iter().for_each(|(text, len)| assert_eq!(huffman_len(text.as_bytes()), *len));
    }

    #[test]
    fn a_long_reason_keeps_its_end() {
        assert_eq!(shortened("short", str::len), "short");
        let cut = shortened(&format!("{}: the cause", "é".repeat(500)), str::len);
        assert!(cut.starts_with("...é") && cut.ends_with(": the cause") && cut.len() <= 120);
    }
}
