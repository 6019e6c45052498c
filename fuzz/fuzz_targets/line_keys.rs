//! The `-k` options of `sort`, and the sort keys that they make of two lines.
#![no_main]

use ringmerge::format::line_keys::LineKeys;

fn sort_key(keys: &LineKeys, line: &[u8]) -> Vec<u8> {
    let mut key = Vec::new();
    keys.write_sort_key(line, |bytes, mask| key.extend(bytes.iter().map(|byte| byte ^ mask)));
    key
}

libfuzzer_sys::fuzz_target!(|input: (&str, Option<u8>, &[u8], &[u8])| {
    let (options, separator, a, b) = input;
    let Ok(keys) = LineKeys::parse(options, separator) else { return };
    assert_eq!(LineKeys::parse(&keys.options(), separator).unwrap().keys, keys.keys);

    let order = sort_key(&keys, a).cmp(&sort_key(&keys, b));
    if keys.keys.iter().all(|key| !key.is_numeric) {
        let mut orders = keys.keys.iter().map(|key| {
            let order = a[keys.select(key, a)].cmp(&b[keys.select(key, b)]);
            if key.is_reversed { order.reverse() } else { order }
        });
        assert_eq!(orders.find(|order| order.is_ne()), order.is_ne().then_some(order));
    }
    keys.print(sort_key(&keys, a).into_iter(), b'\t', drop);
});
