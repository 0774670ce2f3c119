//! Memory sizes, parsed and printed with units.

use std::fmt;
use std::str::FromStr;

/// A size in bytes. It parses from text like `32MiB`, and prints in binary units.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Bytes(pub usize);

impl Bytes {
    /// The budget when none is given. A plan takes only what it can use.
    pub const DEFAULT_BUDGET: Self = Self(1 << 30);

    /// Rounds the size up, and formats it as a value for `--memory`.
    pub fn as_argument(self) -> String {
        match self.0.div_ceil(1 << 10) {
            kibibytes @ ..4096 => format!("{kibibytes}KiB"),
            _ => format!("{}MiB", self.0.div_ceil(1 << 20)),
        }
    }
}

impl FromStr for Bytes {
    type Err = String;

    /// `K`, `Ki` and `KiB` are all 1024 bytes, and `kB` is 1000. Case does not matter.
    fn from_str(text: &str) -> Result<Self, String> {
        let invalid = || format!("{text:?} is not a size; write one like 32MiB, 16M or 0.5 GiB");
        let lower = text.trim().to_ascii_lowercase().replace('_', "");
        let (number, unit) = lower.split_at(lower.find(char::is_alphabetic).unwrap_or(lower.len()));
        let number: f64 = number.trim().parse().map_err(|_| invalid())?;
        let factor = match unit.find(['k', 'm', 'g', 't']) {
            None if matches!(unit, "" | "b" | "bytes") => 1.0,
            Some(0) => {
                let power = "kmgt".find(&unit[..1]).expect("found above") as i32 + 1;
                match &unit[1..] {
                    "" | "i" | "ib" => 1024_f64.powi(power),
                    "b" => 1000_f64.powi(power),
                    _ => return Err(invalid()),
                }
            }
            _ => return Err(invalid()),
        };
        let bytes = (number * factor).round();
        if (0.0..=2_f64.powi(50)).contains(&bytes) {
            Ok(Self(bytes as usize))
        } else {
            Err(invalid())
        }
    }
}

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let text = match (self.0.max(1).ilog2() / 10).min(4) {
            0 => format!("{} bytes", self.0),
            power => {
                let amount = format!("{:.2}", self.0 as f64 / 1024_f64.powi(power as i32));
                let unit = ["KiB", "MiB", "GiB", "TiB"][power as usize - 1];
                format!("{} {unit}", amount.trim_end_matches('0').trim_end_matches('.'))
            }
        };
        f.pad(&text)
    }
}

#[cfg(test)]
mod tests {
    use super::Bytes;

    #[test]
    fn sizes_are_read_as_people_write_them() {
        for text in ["16MiB", "16M", "16Mi", " 16 mib ", "16384k", "16_777_216", "0.015625 GiB"] {
            assert_eq!(text.parse(), Ok(Bytes(16 << 20)), "{text}");
        }
        assert_eq!("16MB".parse(), Ok(Bytes(16_000_000)));
        for text in ["", "MiB", "-1M", "16 MiBs", "1,5G", "1e9", "inf", "9999999T", "16é"] {
            assert!(text.parse::<Bytes>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_suggested_budget_is_enough() {
        for bytes in [1, 1025, 4 << 20, (4 << 20) + 1, 5_555_555].map(Bytes) {
            assert!(bytes.as_argument().parse::<Bytes>().unwrap() >= bytes);
        }
        assert_eq!(
            [0, 1536, 100 << 20].map(|n| Bytes(n).to_string()),
            ["0 bytes", "1.5 KiB", "100 MiB"]
        );
    }
}
