package ringmerge.rig;

import io.netty.bootstrap.ServerBootstrap;
import io.netty.channel.Channel;
import io.netty.channel.ChannelOption;
import io.netty.channel.EventLoopGroup;
import io.netty.channel.nio.NioEventLoopGroup;
import io.netty.channel.socket.nio.NioServerSocketChannel;
import java.lang.reflect.Proxy;
import java.net.InetSocketAddress;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.fs.Path;
import org.apache.hadoop.mapred.ShuffleChannelHandlerContext;
import org.apache.hadoop.mapred.ShuffleChannelInitializer;
import org.apache.hadoop.mapred.ShuffleHandler;
import org.apache.hadoop.mapreduce.MRConfig;
import org.apache.hadoop.mapreduce.security.token.JobTokenIdentifier;
import org.apache.hadoop.mapreduce.security.token.JobTokenSecretManager;
import org.apache.hadoop.security.ssl.SSLFactory;
import org.apache.hadoop.security.token.Token;
import org.apache.hadoop.util.DiskChecker.DiskErrorException;
import org.apache.hadoop.yarn.server.api.AuxiliaryLocalPathHandler;

/**
 * Hadoop's ShuffleHandler over one job directory. The stock one has no setting for its address, so
 * this one opens the listening sockets itself; Hadoop's code handles every request.
 */
public final class LoopbackShuffleHandler extends ShuffleHandler {
  private final EventLoopGroup acceptor = new NioEventLoopGroup(1);
  private final EventLoopGroup workers = new NioEventLoopGroup();
  private final List<String> hosts = new ArrayList<>();
  private final JobDirectory job;
  private final int hostCount;
  private SSLFactory tls;

  /** Listens on one free port of 127.0.0.1, 127.0.0.2 and so on, to pass for several hosts. */
  public LoopbackShuffleHandler(JobDirectory job, int hostCount) {
    this(job, hostCount, job.conf());
  }

  /** The same with a site's settings, which may turn TLS on. */
  public LoopbackShuffleHandler(JobDirectory job, int hostCount, Configuration site) {
    this.job = job;
    this.hostCount = hostCount;
    setAuxiliaryLocalPathHandler((AuxiliaryLocalPathHandler) Proxy.newProxyInstance(
        getClass().getClassLoader(), new Class<?>[] {AuxiliaryLocalPathHandler.class},
        (proxy, method, args) -> find((String) args[0])));
    init(site);
    start();
  }

  /** The host:port of each listening socket. */
  public List<String> hosts() {
    return hosts;
  }

  private Path find(String relative) throws DiskErrorException {
    java.nio.file.Path file = job.root.resolve(relative);
    if (!file.toFile().exists()) {
      throw new DiskErrorException("Could not find " + relative);
    }
    return new Path(file.toString());
  }

  @Override
  protected void serviceStart() throws Exception {
    if (getConfig().getBoolean(MRConfig.SHUFFLE_SSL_ENABLED_KEY, false)) {
      tls = new SSLFactory(SSLFactory.Mode.SERVER, getConfig());
      tls.init();
    }
    Token<JobTokenIdentifier> token = new Token<>();
    token.setPassword(job.secret());
    secretManager = new JobTokenSecretManager();
    secretManager.addTokenForJob(job.spec.jobId, token);
    userRsrc = Map.of(job.spec.jobId, job.spec.user);

    ShuffleChannelHandlerContext context = createHandlerContext();
    ServerBootstrap bootstrap = new ServerBootstrap()
        .group(acceptor, workers)
        .channel(NioServerSocketChannel.class)
        .option(ChannelOption.SO_BACKLOG, DEFAULT_SHUFFLE_LISTEN_QUEUE_SIZE)
        .childOption(ChannelOption.SO_KEEPALIVE, true)
        .childHandler(new ShuffleChannelInitializer(context, tls));
    int port = 0;
    for (int i = 1; i <= hostCount; i++) {
      Channel channel = bootstrap.bind("127.0.0." + i, port).sync().channel();
      allChannels.add(channel);
      port = ((InetSocketAddress) channel.localAddress()).getPort();
      hosts.add("127.0.0." + i + ":" + port);
    }
    context.port = port;
  }

  @Override
  protected void serviceStop() throws Exception {
    super.serviceStop();
    if (tls != null) {
      tls.destroy();
    }
    acceptor.shutdownGracefully();
    workers.shutdownGracefully();
  }
}
