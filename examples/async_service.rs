//! An async service that merges its shards' replies for each request, on one tokio thread.
//!
//! Nothing here blocks, so nothing needs `spawn_blocking`. The service turns requests away when the node
//! is full, and lowers the node's budget while it runs.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_lite::{Stream, stream};
use ringmerge::{Error, Job, Node, Order, Result, Source};
use tokio::task::JoinSet;

const SHARDS: u64 = 3;
const ROWS: u64 = 30;

/// A shard's reply: its rows in key order, after a delay that stands for the network.
fn query_shard(shard: u64) -> impl Stream<Item = io::Result<([u8; 8], String)>> {
    stream::unfold(shard, move |row| async move {
        if row == shard {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        (row < ROWS).then(|| (Ok((row.to_be_bytes(), format!("row {row}"))), row + SHARDS))
    })
}

/// Merges the shards' replies, and sorts the rows again by their text.
async fn handle(node: &Node) -> Result<Vec<String>> {
    let job = Job::new(Order::raw());
    let mut by_key = node.try_merge(&job, (0..SHARDS).map(query_shard).map(Source::stream))?;
    let mut sorter = node.sort(&job)?;
    while let Some(record) = by_key.next_record_async().await? {
        sorter.push_async(record.value, record.key).await?;
    }
    let (mut by_text, mut rows) = (sorter.finish_async().await?, Vec::new());
    while let Some(record) = by_text.next_record_async().await? {
        rows.push(String::from_utf8_lossy(record.key).into_owned());
    }
    Ok(rows)
}

/// A client that is told that the service is busy waits for room, and asks again.
async fn client(node: Arc<Node>) -> Result<Vec<String>> {
    loop {
        match handle(&node).await {
            Err(Error::Full) => node.room().await,
            reply => return reply,
        }
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let node = Arc::new(Node::builder().memory(256 << 20).start()?);
    let clients: JoinSet<_> = (0..2000).map(|_| client(Arc::clone(&node))).collect();

    // Suppose that the rest of the process needs some of the node's memory.
    tokio::time::sleep(Duration::from_millis(10)).await;
    node.set_memory(128 << 20)?;
    node.shrunk().await;

    let mut expected = Vec::from_iter((0..ROWS).map(|row| format!("row {row}")));
    expected.sort();
    for reply in clients.join_all().await {
        assert_eq!(reply?, expected);
    }
    println!("served 2000 requests in {} MiB", node.snapshot().memory.peak_bytes >> 20);
    Ok(())
}
