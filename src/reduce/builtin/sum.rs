//! The arithmetic of `sum`.
//!
//! Invariant: a sum of partial sums is the sum, to the byte, so a combiner may run any number of
//! times. That is why binary floats are refused and decimals in text are added exactly.

use super::decimal::{self, Decimal, Unfit};
use super::fold::Total;
use crate::format::{FormatError, Writable, quote, vint};
use crate::merge::{Emitter, Record, Records};

/// Adds up values of one type.
///
/// `Int`, `Long`, `VInt` and `VLong` wrap around as Java's do. `Text` holds decimal numbers such as
/// `-12`, `3.50` or `1e-05`, which are added exactly. The sum is written without an exponent.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Sum {
    pub(super) key: Option<Writable>,
    pub(super) value: Writable,
    pub(super) writes_last_key: bool,
}

/// Why values could not be added.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SumError {
    /// A type that has no sum.
    #[error("cannot sum {0} values; sum takes int, long, vint, vlong, or text that holds numbers")]
    Unsupported(Writable),
    /// A `Text` value that is no decimal number.
    #[error("the value {value} of the key {key} is not a number such as 12, -3.5 or 1e-05")]
    NotANumber {
        /// The key, quoted.
        key: String,
        /// The value, quoted.
        value: String,
    },
    /// A `Text` value that is too long to be added exactly.
    #[error(
        "a value of the key {key} has more than {} digits before or after its point",
        decimal::PLACES_MAX
    )]
    Overflow {
        /// The key, quoted.
        key: String,
    },
    /// A value that is not of the job's value type.
    #[error("a value of the key {key}: {error}")]
    Malformed {
        /// The key, quoted.
        key: String,
        /// What is wrong with the value.
        error: FormatError,
    },
}

/// Evaluates `$body` with the [`Total`] for a [`Sum`], so that its loop is compiled for that type.
macro_rules! with_total {
    ($sum:expr, |$total:ident| $body:expr) => {{
        use $crate::format::Writable;
        use $crate::reduce::builtin::sum::{DecimalSum, FixedSum, VariableSum};
        match $sum.value {
            Writable::Int => {
                let $total = FixedSum::<4>($sum, 0);
                $body
            }
            Writable::Long => {
                let $total = FixedSum::<8>($sum, 0);
                $body
            }
            Writable::Text => {
                let $total = DecimalSum($sum, Default::default());
                $body
            }
            _ => {
                let $total = VariableSum($sum, 0);
                $body
            }
        }
    }};
}
pub(super) use with_total;

impl Sum {
    /// Sums values of type `value`. The `key` type only makes keys readable in errors.
    pub fn new(key: Option<Writable>, value: Writable) -> Result<Self, SumError> {
        use Writable::{Int, Long, Text, VInt, VLong};
        match value {
            Int | Long | VInt | VLong | Text => Ok(Self { key, value, writes_last_key: false }),
            _ => Err(SumError::Unsupported(value)),
        }
    }

    /// Where unequal keys form one group, writes the last of them instead of the first, as the
    /// `IntSumReducer` and `LongSumReducer` of Hadoop's new API do.
    #[must_use]
    pub fn last_key(self, writes_last_key: bool) -> Self {
        Self { writes_last_key, ..self }
    }

    /// Replaces some records of one key with their sum: a [combiner](crate::Job::combiner).
    pub fn combine(
        self,
        records: &[Record<'_>],
        out: &mut Emitter<'_>,
    ) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
        fn add_up(mut total: impl Total, records: &[Record<'_>]) -> Result<Vec<u8>, SumError> {
            records.iter().try_for_each(|record| total.add(record.key, record.value))?;
            let mut value = Vec::new();
            total.take(&mut value);
            Ok(value)
        }
        if let Some(first) = records.first() {
            out.emit(first.key, &with_total!(self, |total| add_up(total, records))?);
        }
        Ok(())
    }

    #[cold]
    fn quote_key(self, key: &[u8]) -> String {
        let mut printed = Vec::new();
        match self.key.map(|kind| kind.print(key, &mut printed)) {
            Some(Ok(())) => quote(&printed),
            _ => quote(key),
        }
    }

    #[cold]
    fn malformed(self, key: &[u8], value: &[u8]) -> SumError {
        SumError::Malformed { key: self.quote_key(key), error: self.value.malformed(value) }
    }
}

/// Integers of `BYTES` bytes. The low bytes of a sum do not depend on sign or on overflow.
#[derive(Clone)]
pub(super) struct FixedSum<const BYTES: usize>(pub Sum, pub u64);

impl<const BYTES: usize> Total for FixedSum<BYTES> {
    #[inline]
    fn add(&mut self, key: &[u8], value: &[u8]) -> Result<(), SumError> {
        if value.len() != BYTES {
            return Err(self.0.malformed(key, value));
        }
        let mut wide = [0; 8];
        wide[8 - BYTES..].copy_from_slice(value);
        self.1 = self.1.wrapping_add(u64::from_be_bytes(wide));
        Ok(())
    }

    /// Adds into a local copy, so that the sum stays in a register across the entry's repeated
    /// records.
    #[inline(always)]
    fn add_entry(&mut self, records: Records<'_>, index: usize) -> Result<(), SumError> {
        let mut total = self.clone();
        records.try_for_each_of(
            index,
            #[inline(always)]
            |record| total.add(record.key, record.value),
        )?;
        self.1 = total.1;
        Ok(())
    }

    #[inline]
    fn take(&mut self, out: &mut Vec<u8>) {
        out.extend_from_slice(&std::mem::take(&mut self.1).to_be_bytes()[8 - BYTES..]);
    }
}

/// Sums `VInt` and `VLong` values.
#[derive(Clone)]
pub(super) struct VariableSum(pub Sum, pub i64);

impl Total for VariableSum {
    #[inline]
    fn add(&mut self, key: &[u8], value: &[u8]) -> Result<(), SumError> {
        let number = self.0.value.integer(value).ok_or_else(|| self.0.malformed(key, value))?;
        self.1 = self.1.wrapping_add(number);
        Ok(())
    }

    fn take(&mut self, out: &mut Vec<u8>) {
        let total = std::mem::take(&mut self.1);
        let is_narrow = self.0.value == Writable::VInt;
        vint::encode(if is_narrow { (total as i32).into() } else { total }, out);
    }
}

/// Sums `Text` values that hold decimal numbers.
#[derive(Clone)]
pub(super) struct DecimalSum(pub Sum, pub Decimal);

impl Total for DecimalSum {
    #[inline]
    fn add(&mut self, key: &[u8], value: &[u8]) -> Result<(), SumError> {
        let Self(sum, total) = self;
        let text = Writable::Text.payload(value).ok_or_else(|| sum.malformed(key, value))?;
        total.add(text).map_err(|unfit| match unfit {
            Unfit::TooLong => SumError::Overflow { key: sum.quote_key(key) },
            Unfit::NotANumber => {
                SumError::NotANumber { key: sum.quote_key(key), value: quote(text) }
            }
        })
    }

    fn take(&mut self, out: &mut Vec<u8>) {
        std::mem::take(&mut self.1).print(|text| Writable::Text.serialize(text, out));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sum_of(kind: Writable, payloads: &[&[u8]]) -> Result<String, SumError> {
        let sum = Sum::new(Some(Writable::Text), kind)?;
        let (mut result, mut printed) = (Vec::new(), Vec::new());
        with_total!(sum, |total| {
            let mut total = total;
            for payload in payloads {
                let mut value = Vec::new();
                kind.serialize(payload, &mut value);
                total.add(b"\x03key", &value)?;
            }
            total.take(&mut result);
        });
        kind.print(&result, &mut printed).unwrap();
        Ok(String::from_utf8(printed).unwrap())
    }

    fn text_sum(values: &str) -> Result<String, SumError> {
        sum_of(Writable::Text, &Vec::from_iter(values.split('|').map(str::as_bytes)))
    }

    #[test]
    fn integers_wrap_at_their_width() {
        let int =
            sum_of(Writable::Int, &[&i32::MAX.to_be_bytes(), &3i32.to_be_bytes(), &[0xff; 4]]);
        assert_eq!(int.unwrap(), "-2147483647");
        let long = sum_of(Writable::Long, &[&i64::MIN.to_be_bytes(), &[0xff; 8]]);
        assert_eq!(long.unwrap(), i64::MAX.to_string());
        let values: [&[u8]; 2] = [b"\x8c\x7f\xff\xff\xff", b"\x01"];
        assert_eq!(sum_of(Writable::VInt, &values).unwrap(), "-2147483648");
        assert_eq!(sum_of(Writable::VLong, &values).unwrap(), "2147483648");
        assert!(matches!(sum_of(Writable::Long, &[&[0; 4]]), Err(SumError::Malformed { .. })));
        assert!(matches!(sum_of(Writable::Double, &[]), Err(SumError::Unsupported(_))));
    }

    #[test]
    fn text_is_added_exactly() {
        for (values, expected) in [
            ("1|+2| 007 |-4", "6"),
            ("0.1|.2", "0.3"),
            ("1.50|1|2.", "4.50"),
            ("-0.05|0.01", "-0.04"),
            ("-0.0", "0.0"),
            ("9223372036854775807|1", "9223372036854775808"),
            ("1e-05|2.5E+00", "2.50001"),
            ("1e3|-1.5E2|.5e1|2.e0", "857"),
            ("1.50e1|0e999", "15.0"),
            ("1e40|1|-1e40", "1"),
            ("-1e40|0.5", "-9999999999999999999999999999999999999999.5"),
            ("1|-1.5e-40", "0.99999999999999999999999999999999999999985"),
            ("1e-40|-1e-40", "0.0000000000000000000000000000000000000000"),
        ] {
            assert_eq!(text_sum(values).unwrap(), expected);
            assert_eq!(text_sum(expected).unwrap(), expected);
        }
    }

    #[test]
    fn text_that_is_no_number_is_named() {
        for value in
            ["", "-", ".", "1e", "e3", "1e+", "1e1.5", "1e2e3", "1,5", "1.2.3", "--1", "1 2", "NaN"]
        {
            let error = text_sum(&format!("1|{value}")).unwrap_err().to_string();
            assert!(error.contains(&format!("{value:?} of the key \"key\"")), "{error}");
        }
        for value in ["1e400", "1e-401", "1e99999999999999999999", &"9".repeat(401)] {
            assert!(matches!(text_sum(value), Err(SumError::Overflow { .. })), "{value}");
        }
    }

    #[test]
    fn a_sum_of_partial_sums_is_the_sum_over_the_range_of_doubles() {
        let mut rng = fastrand::Rng::with_seed(1);
        for exponent_max in [3, 20, 40, 307].repeat(50) {
            let values = Vec::from_iter((0..6).map(|_| {
                let exponent = rng.i32(-exponent_max..exponent_max);
                format!("{:e}", (rng.f64() - 0.5) * 10f64.powi(exponent))
            }));
            let whole = text_sum(&values.join("|")).unwrap();
            let parts = values.chunks(2).rev().map(|pair| text_sum(&pair.join("|")).unwrap());
            assert_eq!(text_sum(&Vec::from_iter(parts).join("|")).unwrap(), whole);

            let floats = || values.iter().map(|value| value.parse::<f64>().unwrap());
            let error = (whole.parse::<f64>().unwrap() - floats().sum::<f64>()).abs();
            assert!(error <= 1e-14 * floats().map(f64::abs).sum::<f64>(), "{values:?}");
        }
    }
}
