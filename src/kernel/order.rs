//! The orders in which keys can be merged.

use std::cmp::Ordering;
use std::fmt;
use std::sync::Arc;

use super::{Coder, Key, Lead, Numbers, Vectors};
use crate::format::{KeyFields, Writable};

pub(crate) type Compare = dyn Fn(&[u8], &[u8]) -> Ordering + Send + Sync;

/// The order in which every input is sorted, and in which keys come out.
///
/// Keys are compared as they are stored: a Hadoop type in its serialized form, so a `Text` starts
/// with its length.
#[derive(Clone)]
pub struct Order(pub(crate) Kind, pub(crate) Vectors);

#[derive(Clone)]
pub(crate) enum Kind {
    /// Holds the comparator of [tails](Order::with_tails), if keys have any.
    Raw(Option<Arc<Compare>>),
    Text,
    Bytes,
    Numbers(Numbers),
    Custom(Arc<Compare>),
    KeyFields(Arc<KeyFields>, Arc<Compare>),
}

impl Order {
    fn new(kind: Kind) -> Self {
        Self(kind, Vectors::detect())
    }

    /// Unsigned lexicographic order of the whole key, as `[u8]` has.
    pub fn raw() -> Self {
        Self::new(Kind::Raw(None))
    }

    /// Raw order for keys of any length. A key longer than [`HEAD_BYTES`](super::HEAD_BYTES) is
    /// given as a head of that many bytes, then a reference to its *tail*, which is stored
    /// elsewhere. `compare` gets two such references when the heads are equal.
    #[cfg(feature = "cli")]
    pub(crate) fn with_tails(
        compare: impl Fn(&[u8], &[u8]) -> Ordering + Send + Sync + 'static,
    ) -> Self {
        Self::new(Kind::Raw(Some(Arc::new(compare))))
    }

    /// The order of Hadoop's own comparator for a key type.
    pub fn of(writable: Writable) -> Self {
        Self::new(match writable {
            Writable::Text => Kind::Text,
            Writable::Bytes => Kind::Bytes,
            _ => Kind::Numbers(Numbers { writable, decreasing: false }),
        })
    }

    /// `LongWritable.DecreasingComparator`.
    pub fn long_decreasing() -> Self {
        Self::new(Kind::Numbers(Numbers { writable: Writable::Long, decreasing: true }))
    }

    /// `KeyFieldBasedComparator`, on `Text` keys. It contradicts itself on some keys. If such keys
    /// are out of order, a reduce [counts](crate::report::Progress::order_violations) them and goes
    /// on.
    pub fn key_fields(fields: KeyFields) -> Self {
        if fields.is_text_order() {
            return Self::of(Writable::Text);
        }
        let fields = Arc::new(fields);
        Self::new(Kind::KeyFields(Arc::clone(&fields), Arc::new(move |a, b| fields.compare(a, b))))
    }

    /// The caller's total order. It costs a call for each comparison, so where keys can be encoded
    /// to sort as bytes, [`raw`](Self::raw) is faster.
    pub fn custom(compare: impl Fn(&[u8], &[u8]) -> Ordering + Send + Sync + 'static) -> Self {
        Self::new(Kind::Custom(Arc::new(compare)))
    }

    /// The order of two keys, or `None` if one of them is not of this order's type.
    pub fn compare(&self, a: &[u8], b: &[u8]) -> Option<Ordering> {
        with_coder!(self, |coder| {
            let sort_key = |key| coder.prefix_bytes(key).map(|prefix| key.skip(prefix));
            Some(coder.order(sort_key(Key::exact(a))?, sort_key(Key::exact(b))?))
        })
    }

    /// The first words of `key`, or `None` if it is not of this order's type.
    pub(crate) fn lead(&self, key: &[u8]) -> Option<Lead> {
        let key = Key::exact(key);
        with_coder!(self, |coder| coder
            .prefix_bytes(key)
            .map(|prefix| coder.lead(key.skip(prefix))))
    }

    /// Appends the sort key of `key` for a partitioned sort, which compares it as plain bytes
    /// unless the order is custom. Returns false if `key` is not of this order's type.
    pub(crate) fn append_sort_key(&self, key: &[u8], out: &mut Vec<u8>) -> bool {
        let number;
        let bytes = match &self.0 {
            Kind::Raw(_) | Kind::Custom(_) => Some(key),
            Kind::Text => Writable::Text.payload(key),
            Kind::Bytes => Writable::Bytes.payload(key),
            Kind::Numbers(numbers) => {
                number = numbers.value(Key::exact(key)).map(u64::to_be_bytes);
                number.as_ref().map(|bytes| &bytes[..])
            }
            Kind::KeyFields(..) => unreachable!("key fields make their own sort keys"),
        };
        bytes.map(|bytes| out.extend_from_slice(bytes)).is_some()
    }

    /// The order of sort keys whose first `prefix_bytes` compare as plain bytes.
    pub(crate) fn of_sort_keys(&self, prefix_bytes: usize) -> Self {
        let compare = match self.0.clone() {
            Kind::Custom(compare) => compare,
            Kind::Raw(_) | Kind::Text | Kind::Bytes | Kind::Numbers(_) | Kind::KeyFields(..) => {
                return Self::raw();
            }
        };
        Self::custom(move |a, b| {
            let (a, b) = (a.split_at(prefix_bytes), b.split_at(prefix_bytes));
            a.0.cmp(b.0).then_with(|| compare(a.1, b.1))
        })
    }

    pub(crate) fn fields(&self) -> Option<&Arc<KeyFields>> {
        if let Kind::KeyFields(fields, _) = &self.0 { Some(fields) } else { None }
    }

    /// The name of the key type, for errors.
    pub(crate) fn key_name(&self) -> String {
        match &self.0 {
            Kind::Raw(_) | Kind::Custom(_) => "key",
            Kind::Text | Kind::KeyFields(..) => Writable::Text.class_name(),
            Kind::Bytes => Writable::Bytes.class_name(),
            Kind::Numbers(numbers) => numbers.writable.class_name(),
        }
        .to_owned()
    }

    /// A key in readable form for errors, escaped and truncated.
    pub(crate) fn quote(&self, key: &[u8]) -> String {
        let mut printed = Vec::new();
        crate::format::quote(match &self.0 {
            Kind::Text | Kind::KeyFields(..) => Writable::Text.payload(key).unwrap_or(key),
            Kind::Bytes => Writable::Bytes.payload(key).unwrap_or(key),
            Kind::Numbers(numbers) if numbers.writable.print(key, &mut printed).is_ok() => &printed,
            Kind::Numbers(_) | Kind::Raw(_) | Kind::Custom(_) => key,
        })
    }
}

impl fmt::Debug for Order {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Kind::Raw(_) => f.write_str("Order::raw()"),
            Kind::Custom(_) => f.write_str("Order::custom(..)"),
            Kind::KeyFields(..) => f.write_str("Order::key_fields(..)"),
            Kind::Numbers(Numbers { decreasing: true, .. }) => {
                f.write_str("Order::long_decreasing()")
            }
            Kind::Text | Kind::Bytes | Kind::Numbers(_) => {
                write!(f, "Order::of({})", self.key_name())
            }
        }
    }
}

/// Compiles `body` once for each kind of order, and runs the one that applies.
macro_rules! with_coder {
    ($order:expr, |$coder:ident| $body:expr) => {{
        use std::marker::PhantomData;
        use $crate::kernel::{ByteOrder, IntPrefix, Kind, NoPrefix, Opaque, VIntPrefix};
        match &$order.0 {
            Kind::Raw(tails) => {
                let $coder = &ByteOrder::<NoPrefix>(PhantomData, $order.1, tails.as_deref());
                $body
            }
            Kind::Text => {
                let $coder = &ByteOrder::<VIntPrefix>(PhantomData, $order.1, None);
                $body
            }
            Kind::Bytes => {
                let $coder = &ByteOrder::<IntPrefix>(PhantomData, $order.1, None);
                $body
            }
            Kind::Numbers($coder) => $body,
            kind @ (Kind::Custom(compare) | Kind::KeyFields(_, compare)) => {
                let writable =
                    matches!(kind, Kind::KeyFields(..)).then_some($crate::format::Writable::Text);
                let $coder = &Opaque { compare: &**compare, writable };
                $body
            }
        }
    }};
}
pub(crate) use with_coder;
