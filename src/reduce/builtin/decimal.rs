//! Adds decimal numbers in text exactly.
//!
//! Invariant: the printed sum does not depend on the order of its terms. It has as many digits
//! after the point as the term with the most.

/// The most digits on either side of a term's point. Every printed `double` fits.
pub const PLACES_MAX: usize = 400;
/// Room above the highest place for the carries of 2^64 terms.
const CARRY_PLACES: usize = 20;

/// A running sum: `units / 10^units_scale`, plus `columns`.
#[derive(Clone, Default)]
pub struct Decimal {
    units: i128,
    units_scale: usize,
    /// The terms that `units` could not hold, digit by digit and with no carries, from the place
    /// `10^-PLACES_MAX` up. Empty while there are none.
    columns: Vec<i64>,
    columns_scale: usize,
}

/// Why text cannot be added.
pub enum Unfit {
    NotANumber,
    TooLong,
}

/// `sign * digits * 10^power`, where the digits are `whole` and then `fraction`.
struct Term<'a> {
    sign: i8,
    whole: &'a [u8],
    fraction: &'a [u8],
    power: i64,
}

impl<'a> Term<'a> {
    /// Digits with an optional sign, point and exponent. Blanks around them are ignored.
    #[inline]
    fn parse(text: &'a [u8]) -> Option<Self> {
        let (sign, text) = split_sign(text.trim_ascii());
        let (whole, text) = split_digits(text);
        let (fraction, text) = text.strip_prefix(b".").map_or((&[][..], text), split_digits);
        let exponent = match text {
            [] => 0,
            [b'e' | b'E', text @ ..] => {
                let (sign, text) = split_sign(text);
                let (digits @ [_, ..], []) = split_digits(text) else { return None };
                let append =
                    |n: u32, digit: &u8| n.saturating_mul(10).saturating_add((digit - b'0').into());
                i64::from(sign) * i64::from(digits.iter().fold(0, append))
            }
            _ => return None,
        };
        let power = exponent - fraction.len() as i64;
        (whole.len() + fraction.len() > 0).then_some(Self { sign, whole, fraction, power })
    }

    #[inline]
    fn digits(&self) -> impl DoubleEndedIterator<Item = i8> {
        self.whole.iter().chain(self.fraction).map(|digit| (digit - b'0') as i8 * self.sign)
    }

    #[inline]
    fn scale(&self) -> usize {
        (-self.power).max(0) as usize
    }
}

impl Decimal {
    /// After an error the sum is unusable.
    #[inline]
    pub fn add(&mut self, text: &[u8]) -> Result<(), Unfit> {
        let term = Term::parse(text).ok_or(Unfit::NotANumber)?;
        if term.scale() > PLACES_MAX {
            return Err(Unfit::TooLong);
        }
        self.add_to_units(&term).map_or_else(|| self.add_to_columns(&term), Ok)
    }

    /// Calls `write` with the sum, which has no exponent.
    #[inline]
    pub fn print(self, write: impl FnOnce(&[u8])) {
        let mut buffer = itoa::Buffer::new();
        let units = buffer.format(self.units).as_bytes();
        if !self.columns.is_empty() {
            write(&self.print_columns(units));
        } else if self.units_scale > 0 {
            let (sign, digits) = split_sign(units);
            write(&with_point(sign < 0, digits, self.units_scale));
        } else {
            write(units);
        }
    }

    /// Returns `None`, and changes nothing, if the result does not fit in `units`.
    #[inline]
    fn add_to_units(&mut self, term: &Term<'_>) -> Option<()> {
        let shifted = |units: i128, places: i64| match places {
            0 => Some(units),
            _ => units.checked_mul(10i128.checked_pow(places.try_into().ok()?)?),
        };
        let append = |units: i128, digit: i8| units.checked_mul(10)?.checked_add(digit.into());
        let scale = self.units_scale.max(term.scale());
        let added = shifted(term.digits().try_fold(0, append)?, term.power + scale as i64)?;
        self.units = shifted(self.units, (scale - self.units_scale) as i64)?.checked_add(added)?;
        self.units_scale = scale;
        Some(())
    }

    #[cold]
    fn add_to_columns(&mut self, term: &Term<'_>) -> Result<(), Unfit> {
        self.columns.resize(2 * PLACES_MAX, 0);
        self.columns_scale = self.columns_scale.max(term.scale());
        let places = (term.power + PLACES_MAX as i64) as usize..;
        for (place, digit) in places.zip(term.digits().rev()).filter(|&(_, digit)| digit != 0) {
            *self.columns.get_mut(place).ok_or(Unfit::TooLong)? += i64::from(digit);
        }
        Ok(())
    }

    #[cold]
    fn print_columns(mut self, units: &[u8]) -> Vec<u8> {
        let (sign, whole) = split_sign(units);
        let units = Term { sign, whole, fraction: &[], power: -(self.units_scale as i64) };
        assert!(self.add_to_columns(&units).is_ok(), "39 digits fit the columns");
        self.columns.resize(2 * PLACES_MAX + CARRY_PLACES, 0);

        // A carry is left over exactly if `sign` times the sum is negative.
        let carried = |sign: i64| {
            let mut carry = 0;
            let columns = self.columns[PLACES_MAX - self.columns_scale..].iter();
            let digits = Vec::from_iter(columns.map(|column| {
                let total = sign * column + carry;
                carry = total.div_euclid(10);
                b'0' + total.rem_euclid(10) as u8
            }));
            (carry == 0).then_some((sign < 0, digits))
        };
        let (is_negative, mut digits) =
            carried(1).or_else(|| carried(-1)).expect("the sum has one sign or the other");
        while digits.pop_if(|digit| *digit == b'0').is_some() {}
        digits.reverse();
        with_point(is_negative, &digits, self.columns_scale)
    }
}

/// `digits / 10^scale`, with at least one digit before the point.
fn with_point(is_negative: bool, digits: &[u8], scale: usize) -> Vec<u8> {
    let mut text = Vec::with_capacity(digits.len().max(scale) + 3);
    text.extend(is_negative.then_some(b'-'));
    text.extend(std::iter::repeat_n(b'0', (scale + 1).saturating_sub(digits.len())));
    text.extend_from_slice(digits);
    if scale > 0 {
        text.insert(text.len() - scale, b'.');
    }
    text
}

#[inline]
fn split_sign(text: &[u8]) -> (i8, &[u8]) {
    match text {
        [b'-', rest @ ..] => (-1, rest),
        [b'+', rest @ ..] | rest => (1, rest),
    }
}

#[inline]
fn split_digits(text: &[u8]) -> (&[u8], &[u8]) {
    text.split_at(text.iter().take_while(|byte| byte.is_ascii_digit()).count())
}
