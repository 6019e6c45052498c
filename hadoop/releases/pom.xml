<?xml version="1.0" encoding="UTF-8"?>
<project xmlns="http://maven.apache.org/POM/4.0.0"
         xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance"
         xsi:schemaLocation="http://maven.apache.org/POM/4.0.0 https://maven.apache.org/xsd/maven-4.0.0.xsd">
  <modelVersion>4.0.0</modelVersion>

  <groupId>ringmerge</groupId>
  <artifactId>ringmerge-hadoop-releases</artifactId>
  <version>0.1.0</version>
  <description>Runs ReleaseTest on one release of Hadoop; see scripts/test-hadoop-releases</description>

  <properties>
    <project.build.sourceEncoding>UTF-8</project.build.sourceEncoding>
    <maven.compiler.release>8</maven.compiler.release>
    <hadoop.version>2.10.2</hadoop.version>
    <hmac>HmacSHA1</hmac>
    <container.java>${java.home}</container.java>
    <jvm.flags/>
  </properties>

  <dependencyManagement>
    <dependencies>
      <dependency>
        <!-- First, because some releases of Hadoop name an older JUnit. -->
        <groupId>org.junit</groupId>
        <artifactId>junit-bom</artifactId>
        <version>5.13.3</version>
        <type>pom</type>
        <scope>import</scope>
      </dependency>
      <dependency>
        <groupId>org.apache.hadoop</groupId>
        <artifactId>hadoop-project</artifactId>
        <version>${hadoop.version}</version>
        <type>pom</type>
        <scope>import</scope>
      </dependency>
    </dependencies>
  </dependencyManagement>

  <dependencies>
    <dependency>
      <groupId>org.apache.hadoop</groupId>
      <artifactId>hadoop-minicluster</artifactId>
      <version>${hadoop.version}</version>
      <scope>test</scope>
    </dependency>
    <dependency>
      <!-- Only its jobs are used, and they run unchanged on other releases. -->
      <groupId>org.apache.hadoop</groupId>
      <artifactId>hadoop-mapreduce-examples</artifactId>
      <version>2.10.2</version>
      <scope>test</scope>
      <exclusions>
        <exclusion>
          <groupId>*</groupId>
          <artifactId>*</artifactId>
        </exclusion>
      </exclusions>
    </dependency>
    <dependency>
      <!-- The mini cluster of older releases asserts with it. -->
      <groupId>junit</groupId>
      <artifactId>junit</artifactId>
      <version>4.13.2</version>
      <scope>test</scope>
    </dependency>
    <dependency>
      <groupId>org.junit.jupiter</groupId>
      <artifactId>junit-jupiter</artifactId>
      <version>5.13.3</version>
      <scope>test</scope>
    </dependency>
  </dependencies>

  <build>
    <directory>../target/releases/${hadoop.version}</directory>
    <testSourceDirectory>../src/test/java</testSourceDirectory>
    <testResources>
      <testResource>
        <directory>../src/test/resources</directory>
      </testResource>
      <testResource>
        <directory>conf</directory>
        <filtering>true</filtering>
      </testResource>
    </testResources>
    <plugins>
      <plugin>
        <artifactId>maven-resources-plugin</artifactId>
        <version>3.3.1</version>
      </plugin>
      <plugin>
        <artifactId>maven-compiler-plugin</artifactId>
        <version>3.13.0</version>
        <configuration>
          <proc>none</proc>
          <testIncludes>
            <testInclude>**/ReleaseTest.java</testInclude>
            <testInclude>**/Jobs.java</testInclude>
            <testInclude>**/LoopbackCluster.java</testInclude>
          </testIncludes>
        </configuration>
      </plugin>
      <plugin>
        <artifactId>maven-surefire-plugin</artifactId>
        <version>3.5.2</version>
        <configuration>
          <workingDirectory>${project.basedir}/..</workingDirectory>
          <!-- The mini cluster hands java.class.path to its containers. -->
          <useManifestOnlyJar>false</useManifestOnlyJar>
          <argLine>-Xmx1g -XX:TieredStopAtLevel=1 ${jvm.flags}</argLine>
          <systemPropertyVariables>
            <hadoop.version>${hadoop.version}</hadoop.version>
            <hmac>${hmac}</hmac>
            <log.level>INFO</log.level>
          </systemPropertyVariables>
          <environmentVariables>
            <JAVA_HOME>${container.java}</JAVA_HOME>
            <MALLOC_ARENA_MAX>4</MALLOC_ARENA_MAX>
          </environmentVariables>
          <redirectTestOutputToFile>true</redirectTestOutputToFile>
        </configuration>
      </plugin>
    </plugins>
  </build>
</project>
